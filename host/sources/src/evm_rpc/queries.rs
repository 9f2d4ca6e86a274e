//! The `eth_getLogs` filters that cover a plugin's filter. They may match more, since each log is checked again here.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use weir_chain::evm::{FilterSpec, LogFilter};

/// geth refuses longer lists.
const MAX_LIST: usize = 1000;
/// Past this many addresses, it is cheaper to fetch without them than to ask for each thousand.
const MAX_ADDRESSES: usize = 10 * MAX_LIST;
/// Past this many entries, those of one shape are joined, though that matches more.
const MAX_ENTRIES: usize = 8;

/// Each is the members that follow the range in a filter object, with a leading comma. An empty one matches every log.
pub fn queries(spec: &FilterSpec) -> Vec<String> {
    let later_topics = |entry: &LogFilter| entry.topics.iter().skip(1).cloned().collect::<Vec<_>>();
    let mut entries = join(spec.logs.clone(), |entry| (entry.addresses.clone(), later_topics(entry)));
    if entries.len() > MAX_ENTRIES {
        let shape = |entry: &LogFilter| entry.topics.iter().map(Vec::is_empty).collect::<Vec<_>>();
        entries = join(entries, |entry| (entry.addresses.is_empty(), shape(entry)));
    }
    let mut queries = Vec::new();
    for LogFilter { addresses, topics } in entries {
        let mut topics: Vec<_> = topics.iter().map(|it| (1..=MAX_LIST).contains(&it.len()).then_some(it)).collect();
        while topics.pop_if(|last| last.is_none()).is_some() {}
        let mut lists: Vec<_> = addresses.chunks(MAX_LIST).map(Some).collect();
        if !(1..=MAX_ADDRESSES).contains(&addresses.len()) {
            lists = vec![None];
        }
        for list in lists {
            let mut members = Map::new();
            members.extend(list.map(|list| ("address".into(), json!(list))));
            members.extend((!topics.is_empty()).then(|| ("topics".into(), json!(topics))));
            queries.push(members.iter().map(|(name, value): (_, &Value)| format!(r#","{name}":{value}"#)).collect());
        }
    }
    queries.sort();
    queries.dedup();
    if queries.iter().any(String::is_empty) { vec![String::new()] } else { queries }
}

/// Replaces the entries that share a key with one that matches all that they do.
fn join<K: Ord>(entries: Vec<LogFilter>, key: impl Fn(&LogFilter) -> K) -> Vec<LogFilter> {
    fn widen<T>(list: &mut Vec<T>, other: Vec<T>) {
        if list.is_empty() || other.is_empty() { list.clear() } else { list.extend(other) }
    }
    fn tidy<T: Ord>(list: &mut Vec<T>) {
        list.sort_unstable();
        list.dedup();
    }
    let mut groups: BTreeMap<K, Vec<LogFilter>> = BTreeMap::new();
    for entry in entries {
        groups.entry(key(&entry)).or_default().push(entry);
    }
    let joined = groups.into_values().filter_map(|group| {
        let mut all = group.into_iter().reduce(|mut all, entry| {
            widen(&mut all.addresses, entry.addresses);
            all.topics.truncate(entry.topics.len());
            all.topics.iter_mut().zip(entry.topics).for_each(|(list, other)| widen(list, other));
            all
        })?;
        tidy(&mut all.addresses);
        all.topics.iter_mut().for_each(tidy);
        Some(all)
    });
    joined.collect()
}
