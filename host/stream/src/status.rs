//! What is known of a stream at one commit, and how that is stored.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;

use crate::{Digest, Error, Mark, Result, Root, Schema, Space, StreamId, pb};

/// The part of a stream that no reorg will change.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct Finality {
    /// Sequences below this are final.
    pub position: u64,
    /// The digest of those messages.
    pub digest: Digest,
    pub mark: Mark,
}

impl From<&Finality> for pb::Finalize {
    fn from(finality: &Finality) -> Self {
        Self { sequence: finality.position.checked_sub(1), mark: Some(finality.mark.clone()) }
    }
}

/// What one invalidation, or several taken together, removed.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Cut {
    /// Messages at or above this are void.
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    /// Progress falls back to here.
    #[prost(message, required, tag = "2")]
    pub kept: Mark,
    /// It removed final data, as only a rewind or a replay does.
    #[prost(bool, tag = "3")]
    pub below_final: bool,
}

impl Cut {
    /// The one cut that has the effect of both.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.sequence = self.sequence.min(other.sequence);
        self.kept.lower(&other.kept);
        self.below_final |= other.below_final;
        self
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    pub id: StreamId,
    /// How many cuts there have been.
    pub epoch: u64,
    /// The sequence of the next message.
    pub length: u64,
    pub digest: Digest,
    pub progress: Mark,
    pub finality: Finality,
    /// Messages below this are gone.
    pub first: u64,
    /// Messages below this have left the store, and are in the archive unless gone.
    pub first_stored: u64,
    /// The digest of the messages below `first`.
    pub first_digest: Digest,
    pub schema: Arc<Schema>,
    /// The epochs of the streams that this one derives from.
    pub inherited: Vec<Root>,
    /// Where the messages lie. A replay builds another log, and the stream then switches to it.
    pub(crate) log: Space,
    /// Where the cuts and the schema lie.
    pub(crate) history: Space,
    pub(crate) removed: bool,
}

#[derive(prost::Message)]
struct Stored {
    #[prost(bytes = "vec", tag = "1")]
    id: Vec<u8>,
    #[prost(uint64, tag = "2")]
    epoch: u64,
    #[prost(uint64, tag = "3")]
    length: u64,
    #[prost(bytes = "vec", tag = "4")]
    digest: Vec<u8>,
    #[prost(message, required, tag = "5")]
    progress: Mark,
    #[prost(uint64, tag = "6")]
    final_position: u64,
    #[prost(bytes = "vec", tag = "7")]
    final_digest: Vec<u8>,
    #[prost(message, required, tag = "8")]
    final_mark: Mark,
    #[prost(uint64, tag = "9")]
    first: u64,
    #[prost(uint64, tag = "10")]
    first_stored: u64,
    #[prost(bytes = "vec", tag = "11")]
    first_digest: Vec<u8>,
    #[prost(message, repeated, tag = "12")]
    inherited: Vec<Root>,
    #[prost(fixed64, tag = "13")]
    log: u64,
    #[prost(fixed64, tag = "14")]
    history: u64,
}

impl Status {
    pub(crate) fn new(schema: Schema) -> Self {
        let seed = schema.seed_digest();
        Self {
            id: rand::random(),
            epoch: 0,
            length: 0,
            digest: seed,
            progress: Mark::default(),
            finality: Finality { digest: seed, ..Finality::default() },
            first: 0,
            first_stored: 0,
            first_digest: seed,
            schema: Arc::new(schema),
            inherited: Vec::new(),
            log: Space::random(),
            history: Space::random(),
            removed: false,
        }
    }

    /// The epochs of this stream and of all that it derives from. Two streams that
    /// agree on the roots they share are on the same fork.
    pub fn roots(&self) -> Vec<Root> {
        let own = Root { stream_id: Bytes::copy_from_slice(&self.id), epoch: self.epoch };
        self.inherited.iter().cloned().chain([own]).collect()
    }

    pub fn info(&self, name: &str) -> pb::StreamInfo {
        pb::StreamInfo {
            name: name.into(),
            id: Bytes::copy_from_slice(&self.id),
            epoch: self.epoch,
            first: self.first,
            head: self.length.checked_sub(1),
            digest: self.digest.to_bytes(),
            progress: Some(self.progress.clone()),
            r#final: Some((&self.finality).into()),
            schema: Some(Schema::clone(&self.schema)),
        }
    }

    pub(crate) fn schema_key(history: Space) -> Vec<u8> {
        history.key(b"schema")
    }

    /// The key of the cut that began `epoch`.
    pub(crate) fn cut_key(&self, epoch: u64) -> Vec<u8> {
        self.history.numbered(b'c', epoch)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        Stored {
            id: self.id.into(),
            epoch: self.epoch,
            length: self.length,
            digest: self.digest.0.into(),
            progress: self.progress.clone(),
            final_position: self.finality.position,
            final_digest: self.finality.digest.0.into(),
            final_mark: self.finality.mark.clone(),
            first: self.first,
            first_stored: self.first_stored,
            first_digest: self.first_digest.0.into(),
            inherited: self.inherited.clone(),
            log: self.log.0,
            history: self.history.0,
        }
        .encode_to_vec()
    }

    /// `get` reads the schema, which is stored apart because it is large and rarely changes.
    pub(crate) fn decode(bytes: &[u8], get: impl Fn(&[u8]) -> Result<Option<Bytes>>) -> Result<Self> {
        let stored = Stored::decode(bytes)?;
        let damaged = || Error::Damaged("a stream's record is incomplete".into());
        let digest = |bytes: &[u8]| Digest::from_slice(bytes).ok_or_else(damaged);
        let history = Space(stored.history);
        let schema = get(&Self::schema_key(history))?.ok_or_else(damaged)?;
        Ok(Self {
            id: digest(&stored.id)?.0,
            epoch: stored.epoch,
            length: stored.length,
            digest: digest(&stored.digest)?,
            progress: stored.progress,
            finality: Finality {
                position: stored.final_position,
                digest: digest(&stored.final_digest)?,
                mark: stored.final_mark,
            },
            first: stored.first,
            first_stored: stored.first_stored,
            first_digest: digest(&stored.first_digest)?,
            schema: Arc::new(Schema::decode(&schema[..])?),
            inherited: stored.inherited,
            log: Space(stored.log),
            history,
            removed: false,
        })
    }
}
