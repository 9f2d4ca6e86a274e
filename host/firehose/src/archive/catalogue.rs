//! The store's record of what one stream has in the archive, so that no read has to list files.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::Result;
use bytes::Bytes;
use prost::Message;
use weir_stream::{Area, Store, Txn};

use super::files::{bundle_name, link_name, side_name};
use super::index;

const PREFIX: &[u8] = b"archive/";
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
#[derive(Clone, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct Run {
    #[prost(uint64, tag = "1")]
    pub first: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    /// A bundle's base, or an index's first block.
    #[prost(uint64, tag = "3")]
    pub block: u64,
    /// Of a bundle's last message, or of a later one if it is presumed. For an index, of its last block's hash.
    #[prost(bytes = "bytes", tag = "4")]
    pub digest: Bytes,
    /// The digest of the messages before a bundle, unless it is presumed.
    #[prost(bytes = "bytes", tag = "5")]
    pub before: Bytes,
    /// It is another's file, which this node has not looked into. Readers check it.
    #[prost(bool, tag = "6")]
    pub is_presumed: bool,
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

    /// Drops and returns the runs that lie wholly below `sequence`.
    fn take_below(&mut self, sequence: u64, txn: &mut Txn) -> Vec<Run> {
        let gone: Vec<Run> = self.all.drain(..self.all.len() - self.from(sequence).len()).collect();
        gone.iter().for_each(|run| txn.delete(Area::Meta, self.key(run)));
        gone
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
    [PREFIX, stream.as_bytes(), b"/", kind].concat()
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

    /// One that belongs to no store.
    pub fn of(bundles: Vec<Run>, indexes: Vec<Run>) -> Self {
        let [bundles, indexes] = [bundles, indexes].map(|all| Runs { prefix: Vec::new(), all });
        Self { stream: String::new(), home: Home::default(), bundles, indexes }
    }

    /// Whether others may read and write its files.
    pub fn is_shared(&self) -> bool {
        !self.home.place.is_empty()
    }

    /// The streams that have a catalogue.
    pub fn names(store: &Store) -> Result<Vec<String>> {
        let (mut names, mut after) = (Vec::new(), PREFIX.to_vec());
        while let Some((found, _)) = store.scan_after(Area::Meta, PREFIX, &after).next().transpose()? {
            let name = found[PREFIX.len()..].split(|byte| *byte == b'/').next().unwrap_or_default();
            let name = names.push_mut(String::from_utf8(name.into())?);
            after = key(name, &[u8::MAX]);
        }
        Ok(names)
    }

    pub fn save_home(&self, txn: &mut Txn) {
        txn.put(Area::Meta, key(&self.stream, &[HOME]), self.home.encode_to_vec());
    }

    /// The stream's files if they are in the data folder. Elsewhere none is deleted, as others may read it.
    fn own_folder(&self, store: &Store) -> Option<PathBuf> {
        let Home { place, folder, .. } = &self.home;
        (place.is_empty() && !folder.is_empty()).then(|| default_place(store).join(folder))
    }

    /// Forgets the files whose messages have all been pruned.
    pub fn prune(&mut self, store: &Store, first: u64, txn: &mut Txn) -> Result<()> {
        let (bundles, indexes) = (self.bundles.take_below(first, txn), self.indexes.take_below(first, txn));
        let Some(folder) = self.own_folder(store) else { return Ok(()) };
        let names = bundles.iter().flat_map(|run| [bundle_name, side_name, link_name].map(|name| name(run.block)));
        names.chain(indexes.iter().map(index::name)).try_for_each(|name| if_there(fs::remove_file(folder.join(name))))
    }

    /// Forgets a stream.
    pub fn erase(store: &Store, stream: &str) -> Result<()> {
        if let Some(folder) = Self::load(store, stream)?.own_folder(store) {
            if_there(fs::remove_dir_all(folder))?;
        }
        let mut txn = store.begin();
        for entry in store.scan(Area::Meta, &key(stream, &[])) {
            txn.delete(Area::Meta, entry?.0);
        }
        Ok(txn.commit()?)
    }
}

fn if_there(removal: io::Result<()>) -> Result<()> {
    match removal {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
