//! A recorded range of one stream.
//!
//! The file is a version line, then zstd over `weir.v1.Event`s with their lengths: the schema, and each message.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use prost::Message as _;
use weir_stream::pb::{self, event::Kind};
use weir_stream::{Digest, EventKind, Mark, Message, Op, RECORDS_TYPE, Schema, Table};

use crate::embedded::write;

const MAGIC: &[u8] = b"weir fixture 1\n";
/// A fixture is held in memory.
const MAX_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub struct Fixture {
    pub schema: Schema,
    pub messages: Vec<Message>,
    bytes: usize,
}

fn read_event(input: &mut impl BufRead) -> Result<pb::Event> {
    let mut prefix = Vec::new();
    while prefix.len() < 10 && prefix.last().is_none_or(|byte| *byte >= 0x80) {
        ensure!(input.take(1).read_to_end(&mut prefix)? == 1, "it is cut short");
    }
    let length = prost::decode_length_delimiter(&prefix[..])?;
    ensure!(length <= MAX_BYTES, "an event has {length} bytes");
    let mut event = vec![0; length];
    input.read_exact(&mut event)?;
    Ok(pb::Event::decode(&event[..])?)
}

impl Fixture {
    pub fn path(folder: &Path, input: &str) -> PathBuf {
        folder.join(format!("{}.fixture", input.replace('/', "_")))
    }

    pub fn new(schema: Schema) -> Self {
        Self { schema, messages: Vec::new(), bytes: 0 }
    }

    /// Adds a message. A block's view is made afresh, so that a fixture outlives changes to that layout.
    pub fn push(&mut self, mut message: Message) -> Result<()> {
        self.bytes += message.payload.len();
        ensure!(self.bytes <= MAX_BYTES, "a fixture holds at most {} MiB\nhelp: take a shorter range", MAX_BYTES >> 20);
        if let Some(chain) = weir_chain::chain(&self.schema.payload_type) {
            if message.payload.is_empty() {
                message.payload = weir_chain::evm::payload_of_view(&message.view)?;
            }
            message.view = chain.view(&message.payload)?;
        }
        self.messages.push(message);
        Ok(())
    }

    /// Follows a subscription's events.
    pub fn apply(&mut self, event: EventKind) -> Result<()> {
        match event {
            EventKind::Schema(schema) => self.schema = Schema::clone(&schema),
            EventKind::Data { message, .. } => self.push(message)?,
            EventKind::Invalidate(cut) => self.messages.retain(|message| message.sequence < cut.sequence),
            EventKind::Finalize { .. } | EventKind::Heartbeat(_) => {}
        }
        Ok(())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let data = self.messages.iter().map(|Message { mark, payload, .. }| {
            Kind::Data(pb::Data { mark: Some(mark.clone()), payload: payload.clone(), ..pb::Data::default() })
        });
        let mut events = Vec::new();
        for kind in [Kind::Schema(self.schema.clone())].into_iter().chain(data) {
            pb::Event { cursor: String::new(), kind: Some(kind) }.encode_length_delimited(&mut events)?;
        }
        let mut encoder = zstd::Encoder::new(MAGIC.to_vec(), 0)?;
        encoder.include_checksum(true)?;
        std::io::copy(&mut &events[..], &mut encoder)?;
        write(path, encoder.finish()?)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let (mut file, mut magic) = (File::open(path)?, [0; MAGIC.len()]);
            ensure!(
                file.read_exact(&mut magic).is_ok() && magic == MAGIC,
                "it is not a fixture of this version of weir"
            );
            let mut events = BufReader::new(zstd::Decoder::new(file)?.take(2 * MAX_BYTES as u64));
            let mut fixture = Self::new(Schema::default());
            while !events.fill_buf()?.is_empty() {
                fixture.apply(read_event(&mut events)?.kind.context("an event is empty")?.into())?;
            }
            ensure!(!fixture.messages.is_empty(), "it holds no message");
            Ok(fixture)
        };
        read().map_err(|error| {
            anyhow!("cannot read {}: {error:#}\nhelp: make it again with `weir plugin record`", path.display())
        })
    }

    /// A file of JSON objects, each a pushed request. They take the times in `clock` in turn, and then its last.
    pub fn of_json(path: &Path, table: &str, clock: &[i64]) -> Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let tables = vec![Table::json(if table.is_empty() { "events" } else { table })];
        let mut fixture = Self::new(Schema { payload_type: RECORDS_TYPE.into(), tables, ..Schema::default() });
        let values = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        for (index, value) in values.into_iter::<Box<serde_json::value::RawValue>>().enumerate() {
            let value = value.with_context(|| format!("{} is not JSON Lines", path.display()))?;
            if !value.get().starts_with('{') {
                bail!(
                    "value {} of {} is not an object\nhelp: write one object on each line",
                    index + 1,
                    path.display()
                );
            }
            let mut payload = Vec::new();
            weir_stream::Record { table: 0, op: Op::Insert, row: value.get().as_bytes() }.put(&mut payload);
            let mark = Mark::of_time(clock.get(index).or(clock.last()).copied().unwrap_or(1));
            fixture.push(Message {
                sequence: 0,
                mark,
                digest: Digest::default(),
                payload: payload.into(),
                view: Default::default(),
            })?;
        }
        Ok(fixture)
    }
}
