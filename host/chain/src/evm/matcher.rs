//! A filter compiled for speed: the cost of a test does not grow with the number of addresses.

use alloy_primitives::FixedBytes;
use hashbrown::{HashMap, HashSet};
use weir_abi::evm::Log;
use weir_abi::wire::Malformed;

use super::{Address, FilterSpec, wire};

/// Up to this many values, comparing is faster than hashing.
const FEW: usize = 4;

enum Set<const N: usize> {
    Any,
    Few(Vec<[u8; N]>),
    Many(HashSet<[u8; N]>),
}

impl<const N: usize> Set<N> {
    fn new(values: &[FixedBytes<N>]) -> Self {
        let arrays = values.iter().map(|value| value.0);
        match values.len() {
            0 => Self::Any,
            1..=FEW => Self::Few(arrays.collect()),
            _ => Self::Many(arrays.collect()),
        }
    }

    #[inline]
    fn takes(&self, value: Option<&[u8; N]>) -> bool {
        match (self, value) {
            (Self::Any, _) => true,
            (_, None) => false,
            (Self::Few(values), Some(value)) => values.contains(value),
            (Self::Many(values), Some(value)) => values.contains(value),
        }
    }
}

/// Entries, found by the address that they name. `T` is the rest of an entry.
struct Entries<T> {
    rests: Vec<T>,
    by_address: HashMap<[u8; 20], Vec<usize>>,
    any_address: Vec<T>,
}

impl<T> Entries<T> {
    fn new<'a>(entries: impl Iterator<Item = (&'a Vec<Address>, T)>) -> Self {
        let mut all = Self { rests: Vec::new(), by_address: HashMap::new(), any_address: Vec::new() };
        for (addresses, rest) in entries {
            for address in addresses {
                all.by_address.entry(address.0).or_default().push(all.rests.len());
            }
            if addresses.is_empty() { &mut all.any_address } else { &mut all.rests }.push(rest);
        }
        all
    }

    fn is_empty(&self) -> bool {
        self.rests.is_empty() && self.any_address.is_empty()
    }

    #[inline]
    fn any(&self, address: Option<&[u8; 20]>, holds: impl Fn(&T) -> bool) -> bool {
        let named = || address.and_then(|address| self.by_address.get(address));
        self.any_address.iter().any(&holds)
            || named().is_some_and(|entries| entries.iter().any(|entry| holds(&self.rests[*entry])))
    }
}

pub struct Matcher {
    logs: Entries<Vec<Set<32>>>,
    /// By recipient, and then sender and selector.
    transactions: Entries<(Set<20>, Set<4>)>,
    calls: Entries<Set<4>>,
    pub log_transactions: bool,
    pub changes: bool,
    pub every_block: bool,
}

impl Matcher {
    pub fn new(spec: &FilterSpec) -> Self {
        let logs = spec.logs.iter().map(|it| (&it.addresses, it.topics.iter().map(|list| Set::new(list)).collect()));
        let transactions = spec.transactions.iter().map(|it| (&it.to, (Set::new(&it.from), Set::new(&it.selectors))));
        Self {
            logs: Entries::new(logs),
            transactions: Entries::new(transactions),
            calls: Entries::new(spec.calls.iter().map(|it| (&it.addresses, Set::new(&it.selectors)))),
            log_transactions: spec.log_transactions,
            changes: spec.changes,
            every_block: spec.every_block,
        }
    }

    /// Whether logs alone decide if a block passes.
    pub fn selects_by_logs(&self) -> bool {
        self.transactions.is_empty() && self.calls.is_empty() && !self.changes
    }

    #[inline]
    pub fn log_row(&self, log: &Log) -> bool {
        let topics = &log.topics[..usize::from(log.topic_count).min(4)];
        self.log(Some(&log.address), |position| topics.get(position))
    }

    #[inline]
    fn log<'a>(&self, address: Option<&[u8; 20]>, topic: impl Fn(usize) -> Option<&'a [u8; 32]>) -> bool {
        self.logs.any(address, |sets| sets.iter().enumerate().all(|(position, set)| set.takes(topic(position))))
    }

    pub fn transaction(&self, transaction: &wire::Transaction<'_>) -> bool {
        let (from, selector) = (transaction.from.as_array(), transaction.input.first_chunk());
        let holds = |(senders, selectors): &(Set<20>, Set<4>)| senders.takes(from) && selectors.takes(selector);
        self.transactions.any(transaction.to.as_array(), holds)
    }

    /// The receipt's logs that match, with their positions.
    pub fn logs<'a>(
        &self,
        transaction: &wire::Transaction<'a>,
    ) -> impl Iterator<Item = Result<(u32, wire::Log<'a>), Malformed>> {
        keep((!self.logs.is_empty()).then(|| transaction.logs()), |log| {
            self.log(log.address.as_array(), |position| log.topics.as_slice().get(position)?.as_array())
        })
    }

    /// The calls that match, with their positions.
    pub fn calls<'a>(
        &self,
        transaction: &wire::Transaction<'a>,
    ) -> impl Iterator<Item = Result<(u32, wire::Call<'a>), Malformed>> {
        keep((!self.calls.is_empty()).then(|| transaction.calls()), |call| {
            self.calls.any(call.address.as_array(), |selectors| selectors.takes(call.input.first_chunk()))
        })
    }
}

fn keep<T>(
    items: Option<impl Iterator<Item = Result<T, Malformed>>>,
    holds: impl Fn(&T) -> bool,
) -> impl Iterator<Item = Result<(u32, T), Malformed>> {
    let numbered = (0..).zip(items.into_iter().flatten());
    numbered.filter_map(move |(position, item)| item.map(|item| holds(&item).then_some((position, item))).transpose())
}
