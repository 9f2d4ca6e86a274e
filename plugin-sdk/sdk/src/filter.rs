//! What the host selects from a chain for a plugin.
//!
//! Every list is a set of alternatives, and an empty one matches anything.

use alloy_primitives::{Address, B256, Selector};
use serde::Serialize;

use crate::evm::{Call, Log, Transaction};

/// A sorted list of alternatives.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
struct AnyOf<T>(Vec<T>);

impl<T> Default for AnyOf<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Ord> AnyOf<T> {
    fn new(values: impl IntoIterator<Item = impl Into<T>>) -> Self {
        let mut values: Vec<T> = values.into_iter().map(Into::into).collect();
        values.sort_unstable();
        values.dedup();
        Self(values)
    }

    fn admits(&self, value: Option<T>) -> bool {
        self.0.is_empty() || value.is_some_and(|value| self.0.binary_search(&value).is_ok())
    }
}

/// Selects logs by their contract and their topics.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct LogFilter {
    addresses: AnyOf<Address>,
    topics: Vec<AnyOf<B256>>,
}

impl LogFilter {
    /// Matches every log.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only logs of these contracts.
    pub fn addresses(self, addresses: impl IntoIterator<Item = Address>) -> Self {
        Self { addresses: AnyOf::new(addresses), ..self }
    }

    /// Only logs with one of these topics at `position`, from 0 to 3. An event's first indexed field is at 1.
    /// `Address::into_word` makes a topic of an address.
    pub fn topic(mut self, position: usize, topics: impl IntoIterator<Item = impl Into<B256>>) -> Self {
        assert!(position < 4, "a log has topics 0 to 3, and the filter names topic {position}");
        self.topics.resize(self.topics.len().max(position + 1), AnyOf::default());
        self.topics[position] = AnyOf::new(topics);
        self
    }

    pub(crate) fn matches(&self, log: Log<'_>) -> bool {
        let mut topics = log.topics();
        self.addresses.admits(Some(log.address())) && self.topics.iter().all(|wanted| wanted.admits(topics.next()))
    }
}

/// Selects transactions by their sender, their recipient and the function that they call.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct TransactionFilter {
    from: AnyOf<Address>,
    to: AnyOf<Address>,
    selectors: AnyOf<Selector>,
}

impl TransactionFilter {
    /// Matches every transaction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only transactions sent by these accounts.
    pub fn from(self, senders: impl IntoIterator<Item = Address>) -> Self {
        Self { from: AnyOf::new(senders), ..self }
    }

    /// Only transactions sent to these accounts.
    pub fn to(self, recipients: impl IntoIterator<Item = Address>) -> Self {
        Self { to: AnyOf::new(recipients), ..self }
    }

    /// Only transactions whose input starts with one of these, such as `transferCall::SELECTOR`.
    pub fn selectors(self, selectors: impl IntoIterator<Item = impl Into<Selector>>) -> Self {
        Self { selectors: AnyOf::new(selectors), ..self }
    }

    pub(crate) fn matches(&self, transaction: Transaction<'_>) -> bool {
        self.from.admits(Some(transaction.from()))
            && self.to.admits(transaction.to())
            && self.selectors.admits(transaction.selector())
    }
}

/// Selects calls by the account and the function called.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct CallFilter {
    addresses: AnyOf<Address>,
    selectors: AnyOf<Selector>,
}

impl CallFilter {
    /// Matches every call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only calls to these accounts.
    pub fn addresses(self, addresses: impl IntoIterator<Item = Address>) -> Self {
        Self { addresses: AnyOf::new(addresses), ..self }
    }

    /// Only calls whose input starts with one of these.
    pub fn selectors(self, selectors: impl IntoIterator<Item = impl Into<Selector>>) -> Self {
        Self { selectors: AnyOf::new(selectors), ..self }
    }

    pub(crate) fn matches(&self, call: Call<'_>) -> bool {
        self.addresses.admits(Some(call.address())) && self.selectors.admits(call.selector())
    }
}
