//! Reads the text that an instrumented node prints, and gives whole blocks.
//!
//! Protocols 3.0 and 3.1 put a block of any chain on one line. Ethereum's 2.x, and the form
//! before it that has no `INIT`, print one event a line, which the [`Assembler`] puts together.

mod assembler;
mod encode;
mod finish;
mod header;
mod lines;
mod polygon;
mod trace;
mod words;

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use base64::engine::{Engine, Simd, general_purpose::PAD};
use prost_types::Timestamp;
use weir_chain::evm::{self, model};

use crate::Block;
use crate::pb::firehose::BlockMetadata;
use crate::pb::{self, Any};
use assembler::{Assembler, Dialect};
pub use lines::MAX_LINE_BYTES;
use lines::{Line, Lines};
use words::Words;

/// The input stopped within a line or a block. A node that crashed leaves this, and nothing else is wrong.
#[derive(Debug)]
pub struct CutShort(String);

impl std::fmt::Display for CutShort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CutShort {}

#[derive(Debug, PartialEq)]
pub enum Item {
    /// The blocks that follow have this payload type.
    Init(String),
    Block(Block),
    /// A line that is not part of the protocol. A very long one is shortened.
    Other(String),
}

enum Protocol {
    Unknown,
    Blocks { payload_type: String, has_partials: bool },
    Events(Box<Assembler>),
}

pub struct Reader<R> {
    lines: Lines<R>,
    protocol: Protocol,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { lines: Lines::new(input), protocol: Protocol::Unknown }
    }

    /// `None` at the end of the input. An error names its line.
    pub fn read(&mut self) -> Result<Option<Item>> {
        self.next_item().with_context(|| self.position())
    }

    /// The line that was read last.
    pub fn position(&self) -> String {
        self.lines.position()
    }

    /// Where that line lies in the input.
    pub fn line_bytes(&self) -> std::ops::Range<u64> {
        self.lines.bytes()
    }

    /// The transactions that have ended in a block that has not.
    pub fn open_transactions(&self) -> &[model::TransactionTrace] {
        match &self.protocol {
            Protocol::Events(assembler) => assembler.transactions(),
            _ => &[],
        }
    }

    fn next_item(&mut self) -> Result<Option<Item>> {
        loop {
            let item = match self.lines.read()? {
                Some(Line::Other(text)) => Some(Item::Other(String::from_utf8_lossy(text).into_owned())),
                Some(Line::Message(text)) => self.protocol.take(text)?,
                // These end in JSON, which shows whether it is whole.
                Some(Line::Unfinished(text))
                    if text.starts_with(b"END_BLOCK ") || text.starts_with(b"END_APPLY_TRX ") =>
                {
                    self.protocol.take(text).map_err(|_| cut_line())?
                }
                Some(Line::Unfinished(_)) => bail!(cut_line()),
                None => match &self.protocol {
                    Protocol::Events(assembler) if let Some(number) = assembler.open_block() => {
                        bail!(CutShort(format!("the input ends within block {number}")))
                    }
                    _ => return Ok(None),
                },
            };
            if item.is_some() {
                return Ok(item);
            }
        }
    }
}

fn cut_line() -> CutShort {
    CutShort("the input ends within this line\nhelp: if the line is whole, end it with a newline".into())
}

impl Protocol {
    fn take(&mut self, line: &[u8]) -> Result<Option<Item>> {
        let mut words = Words::new(line);
        let name = words.text()?;
        self.dispatch(name, words).with_context(|| format!("cannot read `{name:.40}`"))
    }

    fn dispatch(&mut self, name: &str, words: Words<'_>) -> Result<Option<Item>> {
        match (&mut *self, name) {
            (_, "INIT") => self.init(words).map(|payload_type| Some(Item::Init(payload_type))),
            (Self::Blocks { payload_type, has_partials }, "BLOCK") => {
                Ok(block_line(words, payload_type, *has_partials)?.map(Item::Block))
            }
            (Self::Blocks { .. }, _) => Ok(None),
            (Self::Unknown, "BLOCK") => bail!("no INIT came before it\nhelp: give the node's output from its start"),
            (Self::Unknown, _) => {
                *self = Self::Events(Box::new(Assembler::new(Dialect::OLDEST)));
                self.dispatch(name, words)
            }
            (Self::Events(assembler), _) => Ok(assembler.take(name, words)?.map(Item::Block)),
        }
    }

    /// Returns the payload type.
    fn init(&mut self, mut words: Words<'_>) -> Result<String> {
        let (version, second) = (words.text()?, words.text()?);
        let is_node_name = words.has_more();
        if let "1.0" | "3.0" | "3.1" = version {
            // An Ethereum node gives its name and version where others give their type.
            let payload_type = if is_node_name { evm::PAYLOAD_TYPE } else { pb::type_name(second) };
            let is_name = payload_type.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
            ensure!(is_name && (1..=255).contains(&payload_type.len()), "`{second:.80}` is not a protobuf type");
            ensure!(payload_type != weir_stream::RECORDS_TYPE, "`{payload_type}` is not a chain's block");
            *self = Self::Blocks { payload_type: payload_type.into(), has_partials: version == "3.1" };
            return Ok(payload_type.into());
        }
        let dialect = Dialect::of(version, second)
            .with_context(|| format!("protocol `{version:.20}` is unknown; weir reads 1.0, 2.0 to 2.5, 3.0 and 3.1"))?;
        *self = Self::Events(Box::new(Assembler::new(dialect)));
        Ok(evm::PAYLOAD_TYPE.into())
    }
}

/// `None` for an unfinished version of a block.
fn block_line(mut words: Words<'_>, payload_type: &str, has_partials: bool) -> Result<Option<Block>> {
    let num = words.number()?;
    if has_partials && (1..1000).contains(&words.number::<u64>()?) {
        return Ok(None);
    }
    let (id, parent_num, parent_id) = (words.text()?.into(), words.number()?, words.text()?.into());
    let (lib_num, nanos) = (words.number()?, words.number::<i64>()?);
    let time = Timestamp { seconds: nanos.div_euclid(1_000_000_000), nanos: nanos.rem_euclid(1_000_000_000) as i32 };
    let payload = words.word()?;
    words.end()?;
    let payload = Simd::standard(PAD).decode(payload).context("the payload is not base64")?;
    let place = BlockMetadata { num, id, parent_num, parent_id, lib_num, time: Some(time) };
    Ok(Some(Block { place, payload: Any::new(payload_type, payload) }))
}
