//! Writing large amounts straight into fjall's files. Through its journal, each byte would be written twice.

use bytes::Bytes;

use crate::stream::{CHUNKS, PAYLOADS};
use crate::{Area, Error, Result, Store};

impl Store {
    /// Durably sets or deletes keys, which must ascend, outside any commit. It blocks.
    pub fn ingest(&self, area: Area, changes: impl IntoIterator<Item = (Bytes, Option<Bytes>)>) -> Result<()> {
        if let Some(failure) = self.failure() {
            return Err(Error::Storage(failure));
        }
        let mut changes = changes.into_iter().peekable();
        if changes.peek().is_none() {
            return Ok(());
        }
        let mut write = || {
            let mut ingestion = self.keyspace(area).start_ingestion()?;
            changes.try_for_each(|(key, value)| match value {
                Some(value) => ingestion.write(key, value),
                None => ingestion.write_tombstone(key),
            })?;
            // Finishing flushes the area's memtable, which must not hold part of a commit that is not yet synced.
            let _no_commit = self.0.syncer.committing.write();
            ingestion.finish()
        };
        write().map_err(|error| self.0.syncer.fail(error))
    }

    /// Deletes the messages that were written ahead of a commit that a crash prevented.
    pub(crate) fn drop_uncommitted(&self) -> Result<()> {
        let mut txn = self.begin();
        for status in self.streams().iter().map(crate::Stream::status) {
            for (area, kind) in [(Area::Log, CHUNKS), (Area::Blob, PAYLOADS)] {
                let past_the_end = status.log.numbered(kind, status.length)..status.log.numbered(kind, u64::MAX);
                for guard in self.keyspace(area).range(past_the_end) {
                    txn.delete(area, guard.key()?);
                }
            }
        }
        txn.commit()
    }
}
