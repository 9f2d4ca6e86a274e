//! A protobuf message in a file, behind its format and its checksum.
//!
//! ```text
//! magic and version | length | checksum | message
//! ```

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

const PREFIX_BYTES: usize = 20;

pub type Magic = &'static [u8; 8];

/// The message has under 4 GiB.
pub fn encode(magic: Magic, message: &impl Message) -> Vec<u8> {
    encode_parts(magic, vec![message.encode_to_vec().into()]).concat()
}

/// As [`encode`], for a message that is encoded in parts. It copies none of them.
pub fn encode_parts(magic: Magic, mut parts: Vec<Bytes>) -> Vec<Bytes> {
    let (length, mut checksum) = (parts.iter().map(Bytes::len).sum::<usize>() as u32, Xxh3Default::new());
    parts.iter().for_each(|part| checksum.update(part));
    parts.insert(0, [magic, &length.to_le_bytes()[..], &checksum.digest().to_le_bytes()].concat().into());
    parts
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
