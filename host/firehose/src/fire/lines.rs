//! Splits a node's output into lines, with bounded memory.

use std::io::{BufRead, Read};

use anyhow::{Result, ensure};
use weir_stream::MAX_MESSAGE_BYTES;

/// Room for the largest block, in base64.
pub const MAX_LINE_BYTES: usize = MAX_MESSAGE_BYTES / 3 * 4 + 4096;
/// Of any other output, this much of a line is kept.
const MAX_OTHER_BYTES: usize = 16 << 10;
/// The buffer of a rare, huge line is given back.
const KEPT_BUFFER_BYTES: usize = 16 << 20;

pub enum Line<'a> {
    /// What follows the protocol's prefix.
    Message(&'a [u8]),
    /// A message that the end of the input closed, and not a newline.
    Unfinished(&'a [u8]),
    Other(&'a [u8]),
}

pub struct Lines<R> {
    input: R,
    buffer: Vec<u8>,
    number: u64,
    start: u64,
    end: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), number: 0, start: 0, end: 0 }
    }

    pub fn position(&self) -> String {
        format!("line {} (byte {})", self.number, self.start)
    }

    /// The bytes of the line that was read last.
    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.start..self.end
    }

    pub fn read(&mut self) -> Result<Option<Line<'_>>> {
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER_BYTES);
        let start = self.end;
        let mut is_whole = self.fill(MAX_OTHER_BYTES)?;
        if self.buffer.is_empty() {
            return Ok(None);
        }
        (self.number, self.start) = (self.number + 1, start);
        let text = self.buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.buffer);
        let Some(message) = text.strip_prefix(b"FIRE ").or_else(|| text.strip_prefix(b"DMLOG ")) else {
            if !is_whole {
                self.end += self.input.skip_until(b'\n')? as u64;
            }
            return Ok(Some(Line::Other(self.buffer.trim_ascii_end())));
        };
        let prefix = self.buffer.len() - message.len();
        is_whole = is_whole || self.fill(MAX_LINE_BYTES)?;
        ensure!(is_whole || self.buffer.len() < MAX_LINE_BYTES, "the line is over the limit of {MAX_LINE_BYTES} bytes");
        let message = &self.buffer[prefix..];
        Ok(Some(match message.strip_suffix(b"\n") {
            Some(message) => Line::Message(message.strip_suffix(b"\r").unwrap_or(message)),
            None => Line::Unfinished(message),
        }))
    }

    /// Reads on until the buffer has `limit` bytes, and says whether the line ended.
    fn fill(&mut self, limit: usize) -> Result<bool> {
        let room = (limit - self.buffer.len()) as u64;
        self.end += self.input.by_ref().take(room).read_until(b'\n', &mut self.buffer)? as u64;
        Ok(self.buffer.ends_with(b"\n"))
    }
}
