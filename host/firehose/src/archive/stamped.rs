//! A protobuf message in a file, behind its format and its checksum.
//!
//! ```text
//! magic and version | length | checksum | message
//! ```

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

const PREFIX_BYTES: usize = 20;

pub type Magic = &'static [u8; 8];

/// The message has under 4 GiB.
pub fn encode(magic: Magic, message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut out = Vec::with_capacity(PREFIX_BYTES + length);
    out.extend_from_slice(&[magic, &(length as u32).to_le_bytes()[..], &[0; 8]].concat());
    message.encode(&mut out).expect("a vector grows");
    let checksum = xxh3_64(&out[PREFIX_BYTES..]);
    out[12..PREFIX_BYTES].copy_from_slice(&checksum.to_le_bytes());
    out
}

/// Where the message ends, given the start of its file.
pub fn end(magic: Magic, head: &[u8]) -> Option<usize> {
    Some(PREFIX_BYTES + u32::from_le_bytes(*head.strip_prefix(magic)?.first_chunk()?) as usize)
}

/// `None` if it is damaged, or has another format. The message shares the memory of `content`.
pub fn decode<T: Message + Default>(magic: Magic, content: &Bytes) -> Option<T> {
    let message = content.get(PREFIX_BYTES..end(magic, content)?)?;
    let is_sound = content[12..PREFIX_BYTES] == xxh3_64(message).to_le_bytes();
    is_sound.then(|| T::decode(content.slice_ref(message)).ok())?
}
