//! A stream that a test writes by hand, and sinks on it that run in this process.

use alloy_primitives::{Signed, U256};
use anyhow::Result;
use bytes::Bytes;
use tempfile::TempDir;
use weir_abi::int::{trim_signed, trim_unsigned};
use weir_abi::wire::{Field, put_field, zigzag};
use weir_sinks::{Context, SinkConfig, SinkOptions};
use weir_stream::{
    Column, ColumnType, Coverage, Mark, Op, Order, RECORDS_TYPE, Record, Schema, Space, Store, Table, TableKind, Writer,
};
use weir_tests::PATIENCE;
use weir_tests::sinks::block_on;

pub const U256_MAX: &str = "115792089237316195423570985008687907853269984665640564039457584007913129639935";
pub const I256_MIN: &str = "-57896044618658097711785492504343953926634992332820282019728792003956564819968";

pub fn bigint_min() -> String {
    Signed::<512, 8>::MIN.to_string()
}

/// Columns are written `name:type`, with `?` after the type for optional and `[]` for a list.
pub fn table(name: &str, kind: TableKind, key: &[&str], columns: &[&str]) -> Table {
    let column = |text: &&str| {
        let (name, kind) = text.rsplit_once(':').unwrap();
        let plain = format!("COLUMN_TYPE_{}", kind.trim_end_matches(['?', '[', ']']).to_uppercase());
        let r#type = ColumnType::from_str_name(&plain).unwrap().into();
        Column { name: name.into(), r#type, list: kind.ends_with("[]"), nullable: kind.ends_with('?') }
    };
    let (columns, key) = (columns.iter().map(column).collect(), key.iter().map(|name| name.to_string()).collect());
    Table { name: name.into(), kind: kind.into(), columns, key }
}

/// A table with every type, keyed by `id`.
pub fn every_type() -> Table {
    let columns = "id:u32 flag:bool small:i32 signed:i64 unsigned:u64 float:f64 u256:u256 i256:i256 big:bigint \
        text:text bytes:bytes address:address time:timestamp json:json u64s:u64[] u256s:u256[] i256s:i256[] absent:text?";
    table("every", TableKind::Keyed, &["id"], &columns.split(' ').collect::<Vec<_>>())
}

/// The far end of each type.
pub fn extremes(id: u32) -> String {
    let (u64_max, big, address) = (u64::MAX, bigint_min(), "ab".repeat(20));
    format!(
        "every={id}|true|-2147483648|-9223372036854775808|{u64_max}|0.1|{U256_MAX}|{I256_MIN}|{big}|héllo|00ff|{address}\
         |1700000000000001|{{\"n\":{U256_MAX}}}|{u64_max},9223372036854775808,0|{U256_MAX},10000|{I256_MIN},-1"
    )
}

pub fn plain(id: u32) -> String {
    format!("every={id}|false|0|0|0|0|0|0|0|x|00|{}|0|null", "00".repeat(20))
}

fn put_cell(row: &mut Vec<u8>, number: u32, kind: ColumnType, text: &str) {
    use ColumnType as T;
    let bytes = match kind {
        T::Bool => return put_field(row, number, Field::Varint((text == "true").into())),
        T::U32 | T::U64 => return put_field(row, number, Field::Varint(text.parse().unwrap())),
        T::I32 | T::I64 | T::Timestamp => return put_field(row, number, Field::Varint(zigzag(text.parse().unwrap()))),
        T::F64 => return put_field(row, number, Field::Fixed64(text.parse::<f64>().unwrap().to_bits())),
        T::U256 => trim_unsigned(&text.parse::<U256>().unwrap().to_be_bytes::<32>()).to_vec(),
        T::I256 | T::Bigint => trim_signed(&text.parse::<Signed<512, 8>>().unwrap().to_be_bytes::<64>()).to_vec(),
        T::Text | T::Json => text.into(),
        T::Bytes | T::Address => const_hex::decode(text).unwrap(),
    };
    put_field(row, number, Field::Bytes(&bytes));
}

pub struct Feed {
    pub writer: Writer,
    /// Makes the hashes of each branch differ.
    branch: u8,
    pub folder: TempDir,
}

impl Feed {
    /// A stream of records that follows a chain from block 1.
    pub fn new(tables: Vec<Table>) -> Self {
        Self::of(RECORDS_TYPE, tables)
    }

    pub fn of(payload_type: &str, tables: Vec<Table>) -> Self {
        let folder = TempDir::new().unwrap();
        let coverage = Some(Coverage { first_block: 1, ..Coverage::default() });
        let schema = Schema {
            payload_type: payload_type.into(),
            tables,
            order: Order::Block.into(),
            coverage,
            ..Schema::default()
        };
        let mut writer = Store::open(&folder.path().join("data")).unwrap().create("feed", schema).unwrap();
        writer.commit().unwrap();
        Self { writer, branch: 0, folder }
    }

    pub fn head(&self) -> u64 {
        self.writer.status().progress.number().unwrap_or(0)
    }

    fn mark(&self, block: u64) -> Mark {
        Mark::of_block(block, vec![self.branch, block as u8], block as i64 * 12_000_000)
    }

    /// Adds a block. A record is the table's name, `+` (insert), `=` (upsert) or `-` (delete), and cells split by `|`.
    pub fn block<S: AsRef<str>>(&mut self, records: &[S]) {
        let (mut payload, tables) = (Vec::new(), &self.writer.status().schema.tables);
        for record in records.iter().map(S::as_ref) {
            let (name, cells) = record.split_once(['+', '=', '-']).unwrap();
            let op = [Op::Insert, Op::Upsert, Op::Delete]["+=-".find(&record[name.len()..][..1]).unwrap()];
            let number = tables.iter().position(|table| table.name == name).unwrap();
            let mut row = if tables[number].kind() == TableKind::Json { cells.into() } else { Vec::new() };
            for ((column, cell), field) in tables[number].columns.iter().zip(cells.split('|')).zip(1..) {
                cell.split(|c| c == ',' && column.list)
                    .for_each(|item| put_cell(&mut row, field, column.r#type(), item));
            }
            Record { table: number as u32, op, row: &row }.put(&mut payload);
        }
        self.raw_block(payload);
    }

    pub fn raw_block(&mut self, payload: Vec<u8>) {
        let mark = self.mark(self.head() + 1);
        if !payload.is_empty() {
            self.writer.append(mark.clone(), payload.into(), Bytes::new()).unwrap();
        }
        self.writer.advance(&mark);
        self.writer.commit().unwrap();
    }

    fn position_after(&self, block: u64) -> u64 {
        self.writer.stream().seek_block(block + 1).unwrap()
    }

    /// Voids the blocks after `kept`, final or not.
    pub fn fork(&mut self, kept: u64) {
        self.writer.rewind(self.position_after(kept), &self.mark(kept)).unwrap();
        self.writer.commit().unwrap();
        self.branch = self.branch.wrapping_add(1);
    }

    pub fn finalize(&mut self, block: u64) {
        self.writer.finalize(self.position_after(block), &self.mark(block)).unwrap();
        self.writer.commit().unwrap();
    }

    /// Adds to the schema, as a hot swap does.
    pub fn extend(&mut self, tables: &[Table]) {
        self.writer.set_schema(self.writer.status().schema.extended(tables).unwrap());
        self.writer.commit().unwrap();
    }

    pub fn sink(&self, spec: &str) -> Context {
        self.sink_with(spec, SinkOptions::default())
    }

    pub fn sink_with(&self, spec: &str, options: SinkOptions) -> Context {
        Context {
            name: "out".into(),
            config: SinkConfig { spec: spec.into(), options },
            stream: self.writer.stream().clone(),
            space: Space::random(),
            stop_block: None,
            json: false,
            activity: Default::default(),
            cancel: Default::default(),
        }
    }

    /// Runs the sink through the head.
    pub fn try_drain(&self, cx: &Context) -> Result<()> {
        let run = weir_sinks::run(Context { stop_block: Some(self.head()), ..cx.clone() });
        let ended = block_on(async { tokio::time::timeout(PATIENCE, run).await });
        ended.unwrap_or_else(|_| panic!("the sink is stuck: {:?}", cx.activity.report()))
    }

    #[track_caller]
    pub fn drain(&self, cx: &Context) {
        self.try_drain(cx).unwrap();
    }

    /// Runs a sink that must halt, and returns why.
    #[track_caller]
    pub fn halts(&self, cx: &Context) -> String {
        format!("{:#}", self.try_drain(cx).unwrap_err())
    }
}

/// Why `check` refuses the sink.
#[track_caller]
pub fn refusal(cx: &Context) -> String {
    format!("{:#}", block_on(weir_sinks::check(cx)).unwrap_err())
}

/// A sink that follows its stream.
pub struct Live {
    cx: Context,
    task: tokio::task::JoinHandle<Result<()>>,
}

impl Live {
    pub fn start(cx: &Context) -> Self {
        let cx = Context { cancel: Default::default(), activity: Default::default(), ..cx.clone() };
        let (task,) = block_on(async { (tokio::spawn(weir_sinks::run(cx.clone())),) });
        Self { cx, task }
    }

    pub fn report(&self) -> weir_stream::Report {
        self.cx.activity.report()
    }

    #[track_caller]
    pub fn wait_for_block(&self, block: u64) {
        weir_tests::wait_for(&format!("the sink to commit block {block}"), || {
            assert!(!self.task.is_finished(), "the sink has ended");
            (self.report().block == Some(block)).then_some(())
        });
    }

    /// Waits for it to end by itself.
    pub fn join(self) -> Result<()> {
        block_on(async { tokio::time::timeout(PATIENCE, self.task).await }).unwrap().unwrap()
    }

    pub fn stop(self) {
        self.cx.cancel.cancel();
        self.join().unwrap();
    }

    /// Ends it wherever it is, as `kill -9` would.
    pub fn kill(self) {
        self.task.abort();
        let _ = block_on(self.task);
    }
}
