//! The store's record of what one stream has in the archive, so that no read has to list files.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use bytes::Bytes;
use prost::Message;
use weir_stream::{Area, Store, Txn};

const HOME: u8 = b'h';

#[derive(Clone, PartialEq, prost::Message)]
pub struct Home {
    /// As `--archive` gave it, or empty for the data folder's own.
    #[prost(string, tag = "1")]
    pub place: String,
    /// The stream's name and its first message's digest, so that different histories stay apart.
    #[prost(string, tag = "2")]
    pub folder: String,
    /// This stream has written the bundles below this block. After a rewind it may replace those alone.
    #[prost(uint64, tag = "3")]
    pub written_below: u64,
}

/// The sequences that one file covers.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Run {
    #[prost(uint64, tag = "1")]
    pub first: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    /// A bundle's base, or an index's first block.
    #[prost(uint64, tag = "3")]
    pub block: u64,
    /// Of the last message.
    #[prost(bytes = "bytes", tag = "4")]
    pub digest: Bytes,
}

/// The files of one kind, in order. After a rewind, the last ones hold messages that are void.
pub struct Runs {
    prefix: Vec<u8>,
    pub all: Vec<Run>,
}

impl Runs {
    fn load(store: &Store, prefix: Vec<u8>) -> Result<Self> {
        let all =
            store.scan(Area::Meta, &prefix).map(|entry| Ok(Run::decode(&entry?.1[..])?)).collect::<Result<_>>()?;
        Ok(Self { prefix, all })
    }

    /// The runs that end after `sequence`.
    pub fn from(&self, sequence: u64) -> &[Run] {
        &self.all[self.all.partition_point(|run| run.end <= sequence)..]
    }

    pub fn holding(&self, sequence: u64) -> Option<&Run> {
        self.from(sequence).first().filter(|run| run.first <= sequence)
    }

    pub fn end(&self) -> u64 {
        self.all.last().map_or(0, |run| run.end)
    }

    /// Drops the runs that end after `sequence`.
    pub fn truncate(&mut self, sequence: u64, txn: &mut Txn) {
        while let Some(run) = self.all.pop_if(|run| run.end > sequence) {
            txn.delete(Area::Meta, self.key(&run));
        }
    }

    pub fn push(&mut self, run: Run, txn: &mut Txn) {
        self.truncate(run.first, txn);
        txn.put(Area::Meta, self.key(&run), run.encode_to_vec());
        self.all.push(run);
    }

    fn key(&self, run: &Run) -> Vec<u8> {
        [&self.prefix[..], &run.first.to_be_bytes()].concat()
    }
}

pub struct Catalogue {
    stream: String,
    pub home: Home,
    pub bundles: Runs,
    pub indexes: Runs,
}

fn key(stream: &str, kind: &[u8]) -> Vec<u8> {
    [b"archive/", stream.as_bytes(), b"/", kind].concat()
}

pub fn default_place(store: &Store) -> PathBuf {
    store.path().join(super::DEFAULT_FOLDER)
}

impl Catalogue {
    pub fn load(store: &Store, stream: &str) -> Result<Self> {
        Ok(Self {
            stream: stream.into(),
            home: Home::decode(store.get(Area::Meta, &key(stream, &[HOME]))?.unwrap_or_default())?,
            bundles: Runs::load(store, key(stream, b"b"))?,
            indexes: Runs::load(store, key(stream, b"i"))?,
        })
    }

    pub fn save_home(&self, txn: &mut Txn) {
        txn.put(Area::Meta, key(&self.stream, &[HOME]), self.home.encode_to_vec());
    }

    /// Forgets a stream. Its files go too if they are in the data folder; elsewhere, others may read them.
    pub fn erase(store: &Store, stream: &str) -> Result<()> {
        let home = Self::load(store, stream)?.home;
        if home.place.is_empty() && !home.folder.is_empty() {
            match std::fs::remove_dir_all(default_place(store).join(home.folder)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        let mut txn = store.begin();
        for entry in store.scan(Area::Meta, &key(stream, &[])) {
            txn.delete(Area::Meta, entry?.0);
        }
        Ok(txn.commit()?)
    }
}
