//! Blocks: as a node prints them, in dbin files, as protobuf, and as flat rows.

use std::sync::{Arc, LazyLock};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use weir_abi::evm::{Call, Change, Log, Transaction, View};
use weir_chain::evm::{self, Evm, PAYLOAD_TYPE};
use weir_chain::keys::Keyed;
use weir_firehose::fire::{Item, Reader};
use weir_firehose::{Block, dbin};
use weir_stream::{Chain, Coverage, Filter, Message, Schema};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

struct Filters {
    everything: Arc<dyn Filter>,
    /// For a plugin, and for a client.
    some_logs: [Arc<dyn Filter>; 2],
}

static FILTERS: LazyLock<Filters> = LazyLock::new(|| {
    let coverage = Some(Coverage { detail: "traces".into(), ..Coverage::default() });
    let stream = Schema { payload_type: PAYLOAD_TYPE.into(), coverage, ..Schema::default() };
    let everything = r#"{"logs":[{}],"transactions":[{}],"calls":[{}],"changes":true,"every_block":true}"#;
    let some_logs = format!(r#"{{"logs":[{{"addresses":["{}"]}}]}}"#, "bb".repeat(20));
    Filters {
        everything: Evm.plugin_filter(everything, &stream).unwrap(),
        some_logs: [Evm.plugin_filter(&some_logs, &stream).unwrap(), Evm.client_filter(&some_logs, &stream).unwrap()],
    }
});

/// The message as `filter` passes it.
fn filtered(filter: &Arc<dyn Filter>, payload: &Bytes, view: &Bytes) -> Option<Message> {
    let (payload, view) = (payload.clone(), view.clone());
    let mut message = Message { sequence: 0, mark: Default::default(), digest: Default::default(), payload, view };
    let _ = Evm.keys(&message, &mut Vec::new());
    filter.apply(&mut message).ok()?.then_some(message)
}

/// The data of each log, or `None` if any row points outside the view.
fn log_data(view: &[u8]) -> Option<Vec<&[u8]>> {
    let view = View::new(view)?;
    let inputs = view.rows::<Transaction>()?.iter().map(|row| row.input);
    let calls = view.rows::<Call>()?.iter().flat_map(|row| [row.input, row.output]);
    let code = view.rows::<Change>()?.iter().map(|row| row.code);
    inputs.chain(calls).chain(code).try_for_each(|span| view.heap(span).map(drop))?;
    view.rows::<Log>()?.iter().map(|log| view.heap(log.data)).collect()
}

/// Whichever way a block is read, it has the same logs.
pub fn block(input: &[u8]) -> Option<()> {
    let payload = Bytes::copy_from_slice(input);
    let view = Evm.view(input).ok()?;
    let logs = log_data(&view).expect("a sound view");
    assert_eq!(evm::header(&evm::header_only(input).unwrap()).unwrap(), evm::header(input).unwrap());
    if let Some(all) = filtered(&FILTERS.everything, &payload, &view) {
        assert_eq!(log_data(&all.view), Some(logs));
    }
    let [for_plugin, for_client] = FILTERS.some_logs.each_ref().map(|filter| filtered(filter, &payload, &view));
    assert_eq!(for_plugin.is_some(), for_client.is_some());
    if let (Some(for_plugin), Some(for_client)) = (for_plugin, for_client) {
        let pruned = filtered(&FILTERS.some_logs[0], &for_client.payload, &Evm.view(&for_client.payload).unwrap());
        assert_eq!(pruned.map(|message| message.view), Some(for_plugin.view));
    }
    Some(())
}

/// Sound rows stay sound when they are filtered, and when a block is made from them.
pub fn rows(input: &[u8]) -> Option<()> {
    let view = Bytes::copy_from_slice(input);
    let [narrowed, _] = FILTERS.some_logs.each_ref().map(|filter| filtered(filter, &Bytes::new(), &view));
    let logs = log_data(input)?;
    if let Some(narrowed) = narrowed {
        assert!(log_data(&narrowed.view).expect("a sound view").iter().all(|data| logs.contains(data)));
    }
    let rebuilt = Evm.view(&evm::payload_of_view(input).unwrap()).unwrap();
    assert_eq!(log_data(&rebuilt), Some(logs));
    Some(())
}

/// A block survives a dbin record, and is then checked as a source would.
fn ingest(found: Block) -> Option<()> {
    let mut record = Vec::new();
    dbin::put_record(&mut record, &found);
    assert_eq!(dbin::parse_record(record.split_off(4).into()).unwrap(), found);
    let is_evm = found.payload.type_name() == PAYLOAD_TYPE;
    let (_, body) = found.into_parts().ok()?;
    assert!(!is_evm || block(&body.payload).is_some());
    Some(())
}

fn printed_blocks(input: &[u8]) -> Option<Vec<Block>> {
    let (mut reader, mut blocks) = (Reader::new(input), Vec::new());
    while let Some(item) = reader.read().ok()? {
        if let Item::Block(block) = item {
            blocks.push(block);
        }
    }
    Some(blocks)
}

pub fn fire(input: &[u8]) -> Option<()> {
    printed_blocks(input)?.into_iter().try_for_each(ingest)
}

pub fn dbin(input: &[u8]) -> Option<()> {
    let name = if input.starts_with(&ZSTD_MAGIC) { "input.dbin.zst" } else { "input.dbin" };
    dbin::Reader::new(name, input).ok()?.try_for_each(|block| ingest(block.ok()?))
}

/// A block of one transaction, with an inner call, two logs and a change of each kind.
fn events(variant: &str) -> String {
    let ([from, to, other], [hash, parent]) =
        (["aa", "bb", "cc"].map(|byte| byte.repeat(20)), ["11", "22"].map(|byte| byte.repeat(32)));
    let log = |address: &str| format!(r#"{{"address":"0x{address}","topics":["0x{hash}"],"data":"0x01"}}"#);
    let header = format!(r#"{{"number":"0x9","hash":"0x{hash}","parentHash":"0x{parent}","timestamp":"0x5"}}"#);
    let lines = [
        format!("INIT 2.3 {variant} 1"),
        "BEGIN_BLOCK 9".into(),
        format!("BEGIN_APPLY_TRX {hash} {to} 01 1b {hash} {hash} 90000 07 1 a9059cbb 00 . . 0 1 0"),
        format!("TRX_FROM {from}"),
        format!("NONCE_CHANGE 0 {from} 1 2 2"),
        "EVM_RUN_CALL CALL 1 3".into(),
        format!("EVM_PARAM CALL 1 {from} {to} 01 80000 a9059cbb"),
        format!("ADD_LOG 1 0 {to} {hash} 01 4"),
        "EVM_RUN_CALL DELEGATE 2 5".into(),
        format!("EVM_PARAM DELEGATE 2 {to} {other} . 70000 ."),
        format!("STORAGE_CHANGE 2 {to} {hash} {parent} {hash} 6"),
        format!("CODE_CHANGE 2 {other} {parent} . {hash} 6000 7"),
        format!("ADD_LOG 2 1 {other} {hash} 01 8"),
        "EVM_END_CALL 2 100 . 9".into(),
        "EVM_END_CALL 1 50 01 10".into(),
        format!("END_APPLY_TRX 21000 . 21000 00 11 [{},{}]", log(&to), log(&other)),
        "FINALIZE_BLOCK 9".into(),
        format!("BALANCE_CHANGE 0 {from} 01 02 reward_mine_block 1"),
        format!(r#"END_BLOCK 9 500 {{"header":{header},"uncles":null}}"#),
    ];
    lines.map(|line| format!("FIRE {line}\n")).concat()
}

fn sample() -> Block {
    printed_blocks(events("geth").as_bytes()).unwrap().remove(0)
}

pub fn fire_seeds() -> Vec<Vec<u8>> {
    let Block { place, payload } = sample();
    let (id, parent, payload) = (place.id, place.parent_id, STANDARD.encode(payload.value));
    crate::texts(&[
        &events("geth"),
        &events("polygon"),
        &format!("starting\nFIRE INIT 3.0 {PAYLOAD_TYPE}\nFIRE BLOCK 9 {id} 8 {parent} 2 5000000000 {payload}\n"),
        "FIRE INIT 3.1 sf.acme.type.v1.Block\nFIRE BLOCK 7 1004 Xz 5 Wx 2 1500000000 AQI=\n",
    ])
}

pub fn dbin_seeds() -> Vec<Vec<u8>> {
    let mut file = dbin::header(PAYLOAD_TYPE);
    dbin::put_record(&mut file, &sample());
    vec![zstd::bulk::compress(&file, 1).unwrap(), file]
}

pub fn block_seeds() -> Vec<Vec<u8>> {
    vec![sample().payload.value.into()]
}

pub fn rows_seeds() -> Vec<Vec<u8>> {
    let payload = sample().payload.value;
    let stored = Evm.view(&payload).unwrap();
    vec![filtered(&FILTERS.everything, &payload, &stored).unwrap().view.into(), stored.into()]
}
