//! Firehose's file of blocks: `dbin`, a version, a header, and then records that each follow their length.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message as _;
use weir_chain::evm;
use weir_stream::MAX_MESSAGE_BYTES;

use crate::Block;
use crate::pb::firehose::BlockMetadata;
use crate::pb::{self, Any, bstream};

const MAGIC: &[u8] = b"dbin";
const ETHEREUM_KIND: i32 = 2;
const MAX_RECORD_BYTES: usize = MAX_MESSAGE_BYTES + 4096;
/// A damaged length must not claim more memory than this before the bytes arrive.
const TRUSTED_LENGTH: usize = 8 << 20;

/// The start of a file whose blocks have this type.
pub fn header(payload_type: &str) -> Vec<u8> {
    let url = pb::type_url(payload_type);
    [MAGIC, &[1], &(url.len() as u16).to_be_bytes(), url.as_bytes()].concat()
}

/// Appends a block's record, after its length.
pub fn put_record(out: &mut Vec<u8>, block: &Block) {
    let BlockMetadata { num, id, parent_num, parent_id, lib_num, time } = block.place.clone();
    let payload = Some(block.payload.clone());
    let record = bstream::Block {
        number: num,
        id,
        parent_id,
        timestamp: time,
        lib_num,
        parent_num,
        payload,
        ..Default::default()
    };
    out.extend_from_slice(&(record.encoded_len() as u32).to_be_bytes());
    out.reserve(record.encoded_len());
    record.encode(out).expect("a vector grows");
}

/// Reads a record without its length. The block shares its memory.
pub fn parse_record(record: Bytes) -> Result<Block> {
    let record = bstream::Block::decode(record)?;
    let (payload, parent_num) = match record.payload {
        Some(payload) => (payload, record.parent_num),
        None if record.payload_kind == ETHEREUM_KIND => {
            (Any::new(evm::PAYLOAD_TYPE, record.payload_buffer), record.number.saturating_sub(1))
        }
        None => bail!("it has no payload, or an old-style one that is not Ethereum's"),
    };
    let bstream::Block { number: num, id, parent_id, lib_num, timestamp: time, .. } = record;
    Ok(Block { place: BlockMetadata { num, id, parent_num, parent_id, lib_num, time }, payload })
}

/// The blocks of one file. Errors give the position, counted in uncompressed bytes.
pub struct Reader<'a> {
    input: Box<dyn Read + Send + 'a>,
    position: u64,
}

impl<'a> Reader<'a> {
    /// Takes a file's content, which is compressed if its name ends in `.zst`.
    pub fn new(name: &str, content: &'a [u8]) -> Result<Self> {
        ensure!(!content.is_empty(), "the file is empty");
        let input: Box<dyn Read + Send> =
            if name.ends_with(".zst") { Box::new(zstd::Decoder::with_buffer(content)?) } else { Box::new(content) };
        let mut reader = Self { input, position: 0 };
        reader.skip_header().context("at byte 0")?;
        Ok(reader)
    }

    fn skip_header(&mut self) -> Result<()> {
        let length = match self.exactly(5)?.strip_prefix(MAGIC) {
            Some([0]) => 5,
            Some([1]) => self.exactly(2)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte)),
            Some(version) => bail!("the file has dbin version {}, and weir reads 0 and 1", version[0]),
            None => bail!("it is not a dbin file; the name of a compressed one ends in .dbin.zst"),
        };
        self.exactly(length).map(drop)
    }

    fn up_to(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length.min(TRUSTED_LENGTH));
        self.position += self.input.by_ref().take(length as u64).read_to_end(&mut bytes)? as u64;
        Ok(bytes)
    }

    fn exactly(&mut self, length: usize) -> Result<Vec<u8>> {
        let bytes = self.up_to(length)?;
        ensure!(bytes.len() == length, "the file is cut short: {} of {length} bytes are there", bytes.len());
        Ok(bytes)
    }

    fn block(&mut self) -> Result<Option<Block>> {
        let length = match self.up_to(4)?[..] {
            [] => return Ok(None),
            [a, b, c, d] => u32::from_be_bytes([a, b, c, d]) as usize,
            _ => bail!("the file is cut short within a record's length"),
        };
        ensure!(length <= MAX_RECORD_BYTES, "a record has {length} bytes, over the limit of {MAX_MESSAGE_BYTES}");
        parse_record(self.exactly(length)?.into()).map(Some)
    }

    /// Where the next record starts.
    pub fn position(&self) -> u64 {
        self.position
    }
}

impl Iterator for Reader<'_> {
    type Item = Result<Block>;

    fn next(&mut self) -> Option<Self::Item> {
        let start = self.position;
        let block = self.block().with_context(|| format!("at byte {start}"));
        block.inspect_err(|_| self.input = Box::new(io::empty())).transpose()
    }
}
