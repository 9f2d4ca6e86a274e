//! The whole store at one moment, as a run of bytes, and a new store made from that.
//!
//! A dump is the store's format on a line, then entries, each `area | key length | value length | key | value`,
//! and then [`END`]. Lengths are four bytes, big-endian.

use std::collections::HashMap;
use std::io::{BufRead, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fjall::{PersistMode, Readable, Snapshot};

use crate::store::{AREAS, FORMAT, STREAMS, entry};
use crate::{Area, Error, Status, Store, StreamId};

const END: u8 = u8::MAX;
const COMMIT_BYTES: usize = 8 << 20;
const DAMAGED: &str = "the backup is damaged or cut short";

impl Store {
    /// Writes every area as of one commit, while later ones go on. Returns the streams as they were then.
    pub fn dump(&self, out: &mut impl Write) -> Result<Vec<(String, Status)>> {
        ensure!(self.failure().is_none(), "the store has failed\nhelp: restart the node first");
        let snapshot = self.0.db.snapshot();
        // This waits for the journal's lock, and so for a commit that the snapshot caught half applied.
        self.0.db.persist(PersistMode::SyncData).map_err(Error::from)?;
        writeln!(out, "{FORMAT}")?;
        for area in AREAS {
            for entry in self.entries(&snapshot, area) {
                let (key, value) = entry?;
                out.write_all(&[area as u8])?;
                out.write_all(&u32::try_from(key.len())?.to_be_bytes())?;
                out.write_all(&u32::try_from(value.len())?.to_be_bytes())?;
                out.write_all(&key)?;
                out.write_all(&value)?;
            }
        }
        out.write_all(&[END])?;
        let meta = self.keyspace(Area::Meta);
        let get = |key: &[u8]| Ok(snapshot.get(meta, key)?.map(Bytes::from));
        let stream = |guard| {
            let (key, value) = entry(guard)?;
            Ok((String::from_utf8_lossy(&key[STREAMS.len()..]).into_owned(), Status::decode(&value, get)?))
        };
        snapshot.prefix(meta, STREAMS).map(stream).collect()
    }

    /// All of an area, checked.
    pub(crate) fn entries(
        &self,
        snapshot: &Snapshot,
        area: Area,
    ) -> impl Iterator<Item = crate::Result<(Bytes, Bytes)>> {
        snapshot.iter(self.keyspace(area)).map(move |guard| {
            let (key, value) = entry(guard)?;
            if area == Area::Blob {
                self.check_length(snapshot, &key, &value)?;
            }
            Ok((key, value))
        })
    }

    /// Makes a new data folder from a dump.
    ///
    /// Its streams get new ids. The old store may have gone on, and used the same epochs and sequences
    /// for other data, so its cursors must resume by digest.
    pub fn load(path: &Path, dump: &mut impl BufRead) -> Result<()> {
        let mut found = String::new();
        dump.take(64).read_line(&mut found).context(DAMAGED)?;
        ensure!(
            found.trim() == FORMAT,
            "its store has the format `{}`, which this weir cannot read\nhelp: use the weir that wrote it",
            found.trim()
        );
        let store = Self::open(path)?;
        let (mut txn, mut size) = (store.begin(), 0);
        while let Some((area, key, value)) = take_entry(dump).context(DAMAGED)? {
            size += key.len() + value.len() + 64;
            txn.put(area, key, value);
            if size >= COMMIT_BYTES {
                std::mem::replace(&mut txn, store.begin()).commit()?;
                size = 0;
            }
        }
        // Reading to the end is what makes a decompressor compare its checksum.
        ensure!(dump.fill_buf().context(DAMAGED)?.is_empty(), DAMAGED);
        txn.commit()?;
        store.renew_ids()
    }

    fn renew_ids(&self) -> Result<()> {
        let mut statuses = Vec::new();
        for entry in self.scan(Area::Meta, STREAMS.as_bytes()) {
            let (key, value) = entry?;
            statuses.push((key, Status::decode(&value, |key| self.get(Area::Meta, key))?));
        }
        let ids: HashMap<Vec<u8>, StreamId> = statuses.iter().map(|(_, it)| (it.id.into(), rand::random())).collect();
        let mut txn = self.begin();
        for (key, mut status) in statuses {
            status.id = ids[&status.id[..]];
            for root in &mut status.inherited {
                root.stream_id = ids.get(&root.stream_id[..]).map_or(root.stream_id.clone(), |id| id.to_vec().into());
            }
            txn.put(Area::Meta, key, status.encode());
        }
        Ok(txn.commit()?)
    }
}

fn take_entry(dump: &mut impl Read) -> Result<Option<(Area, Bytes, Bytes)>> {
    let (mut area, mut lengths) = ([0], [[0; 4]; 2]);
    dump.read_exact(&mut area)?;
    if area == [END] {
        return Ok(None);
    }
    dump.read_exact(lengths.as_flattened_mut())?;
    let [key, value] = lengths.map(|length| {
        let (length, mut bytes) = (u32::from_be_bytes(length), Vec::new());
        // The buffer grows with what is there, not with what a damaged length claims.
        ensure!(dump.take(length.into()).read_to_end(&mut bytes)? == length as usize, "it ends within an entry");
        Ok(Bytes::from(bytes))
    });
    Ok(Some((*AREAS.get(usize::from(area[0])).context("an entry has no area")?, key?, value?)))
}
