//! Reading state in key order: layers of changes, over the store's sorted keys.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use weir_stream::Area;

use super::{MAX_KEY_BYTES, State, Undo, unreadable};
use crate::Fault;

const MAX_PAGE_ENTRIES: usize = 10_000;
const MAX_PAGE_BYTES: usize = 2 << 20;

/// Keys with their values, in key order.
type Entries = Vec<(Vec<u8>, Vec<u8>)>;
type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// Which entries to read.
#[derive(Debug, Clone, Default)]
pub struct StateQuery {
    pub prefix: Vec<u8>,
    pub after: Option<Vec<u8>>,
    pub limit: usize,
    /// See `ReadStateRequest.sequence`.
    pub sequence: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub struct StatePage {
    pub entries: Entries,
    pub more: bool,
    pub sequence: Option<u64>,
    pub epoch: u64,
}

/// Merges two sorted layers. Where both have a key, `upper` counts.
fn lay_over<'a>(
    upper: impl Iterator<Item = Change<'a>>,
    lower: impl Iterator<Item = Change<'a>>,
) -> impl Iterator<Item = Change<'a>> {
    let (mut upper, mut lower) = (upper.peekable(), lower.peekable());
    std::iter::from_fn(move || {
        let Some(top) = upper.next_if(|top| lower.peek().is_none_or(|below| top.0 <= below.0)) else {
            return lower.next();
        };
        lower.next_if(|below| below.0 == top.0);
        Some(top)
    })
}

impl State {
    /// One page of the entries that start with `prefix` and sort after `after`.
    pub fn scan(&mut self, prefix: &[u8], after: Option<&[u8]>, limit: usize) -> Result<Entries, Fault> {
        if prefix.len().max(after.map_or(0, <[u8]>::len)) > MAX_KEY_BYTES {
            return Err(Fault::Failed(format!("a scan's prefix or start has more than {MAX_KEY_BYTES} bytes")));
        }
        Ok(self.page(prefix, after, limit, &[]).map_err(unreadable)?.entries)
    }

    /// Reads the state as it was before `undone`, which is oldest first.
    pub(crate) fn read_before(&mut self, query: &StateQuery, undone: &[Undo]) -> weir_stream::Result<StatePage> {
        self.page(&query.prefix, query.after.as_deref(), query.limit, undone)
    }

    fn page(
        &mut self,
        prefix: &[u8],
        after: Option<&[u8]>,
        limit: usize,
        undone: &[Undo],
    ) -> weir_stream::Result<StatePage> {
        let mut page = StatePage::default();
        if prefix.len().max(after.map_or(0, <[u8]>::len)) > MAX_KEY_BYTES {
            return Ok(page);
        }
        let young = &self.young;
        self.sorted.extend(self.unsorted.drain(..).map(|index| (young.at(index as usize).0.into(), index)));
        let start = after.filter(|after| *after >= prefix).map_or(Bound::Included(prefix), Bound::Excluded);
        let range = (start, Bound::Unbounded);
        let earlier: BTreeMap<&[u8], _> =
            undone.iter().rev().map(|undo| (&undo.key[..], undo.value.as_deref())).collect();
        let earlier = earlier.range::<[u8], _>(range).map(|(key, value)| (*key, *value));
        let young =
            self.sorted.range::<[u8], _>(range).map(|(key, index)| (&key[..], young.at(*index as usize).1.value()));
        let old = self.old.iter().flat_map(|old| old.changes(|key| key < prefix || Some(key) <= after));
        let changed = lay_over(lay_over(earlier, young), old);
        let mut changed = changed.take_while(|(key, _)| key.starts_with(prefix)).peekable();

        let (store, space) = (&self.backing.store, self.backing.space);
        let own = space.key(&[]).len();
        let mut stored = store.scan_after(Area::State, &space.key(prefix), &space.key(after.unwrap_or_default()));
        let mut next_stored: Option<(Bytes, Bytes)> = stored.next().transpose()?;
        let mut bytes = 0;
        loop {
            let newer = changed.next_if(|(key, _)| next_stored.as_ref().is_none_or(|stored| *key <= &stored.0[own..]));
            let (key, value) = match (newer, &next_stored) {
                (Some((key, value)), _) => (key.to_vec(), value.map(<[u8]>::to_vec)),
                (None, Some((key, value))) => (key[own..].to_vec(), Some(value.to_vec())),
                (None, None) => return Ok(page),
            };
            if next_stored.as_ref().is_some_and(|stored| stored.0[own..] == key) {
                next_stored = stored.next().transpose()?;
            }
            let Some(value) = value else { continue };
            if page.entries.len() >= limit.min(MAX_PAGE_ENTRIES) || bytes >= MAX_PAGE_BYTES {
                page.more = true;
                return Ok(page);
            }
            bytes += key.len() + value.len();
            page.entries.push((key, value));
        }
    }
}
