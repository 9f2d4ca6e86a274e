//! Views of an EVM block. They read the host's flat rows in place, so a field costs nothing until it is used.

use alloy_primitives::{Address, B256, Selector, U256};
use alloy_sol_types::{SolCall, SolEvent, SolType, TopicList};
use weir_abi::evm::{self as flat, View};

use crate::place::{self, Place};
use crate::{Error, Result, Timestamp};

/// Accessors that each convert one field of a flat row.
macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident -> $type:ty = |$row:ident| $value:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(self) -> $type {
            let $row = self.row();
            $value
        }
    )*};
}

mod trace;

pub use trace::{Call, CallKind, Change, Changed};

/// A block, with those of its logs and transactions that the input's filters match.
///
/// From a source at `logs` detail only its number, time and hash are known, and the rest is zero.
#[derive(Debug, Clone, Copy)]
pub struct Block<'a>(&'a View<'a>);

impl<'a> Block<'a> {
    /// Calls `read` with the block in `bytes`.
    #[inline]
    pub(crate) fn with<T>(bytes: &[u8], read: impl FnOnce(Block<'_>) -> Result<T>) -> Result<T> {
        let view = View::new(bytes).ok_or_else(|| {
            Error::plain(
                "the host's block layout is not this SDK's\nhelp: rebuild with this node's `weir plugin build`",
            )
        })?;
        read(Block(&view))
    }

    #[inline]
    fn row(self) -> &'a flat::Header {
        self.0.header
    }

    #[inline]
    fn rows<R: flat::Row>(self) -> &'a [R] {
        self.0.rows().expect("the host's rows lie within the block")
    }

    #[inline]
    fn heap(self, span: flat::Span) -> &'a [u8] {
        self.0.heap(span).expect("the host's spans lie within the block")
    }

    fields! {
        /// Its height.
        number -> u64 = |row| row.number.get();
        /// Its time.
        timestamp -> Timestamp = |row| Timestamp::from_seconds(row.timestamp.get().try_into().unwrap_or(i64::MAX));
        /// Its hash.
        hash -> B256 = |row| row.hash.into();
        /// The hash of the block before it.
        parent_hash -> B256 = |row| row.parent_hash.into();
        /// Who receives its fees.
        coinbase -> Address = |row| row.coinbase.into();
        /// The gas that its transactions used.
        gas_used -> u64 = |row| row.gas_used.get();
        /// The most gas that it could use.
        gas_limit -> u64 = |row| row.gas_limit.get();
        /// The base fee per gas, since London.
        base_fee -> Option<U256> = |row| row.base_fee.get().map(U256::from_be_bytes);
    }

    /// The matching logs, in order.
    #[inline]
    pub fn logs(self) -> impl ExactSizeIterator<Item = Log<'a>> {
        self.rows().iter().map(move |row| Log { block: self, row })
    }

    /// The matching logs that decode as `E`, in order.
    #[inline]
    pub fn events<E: SolEvent>(self) -> impl Iterator<Item = (E, Log<'a>)> {
        self.logs().filter_map(|log| Some((log.decode()?, log)))
    }

    /// The transactions that a transaction filter matches, in order.
    #[inline]
    pub fn transactions(self) -> impl Iterator<Item = Transaction<'a>> {
        let matched = self.rows::<flat::Transaction>().iter().filter(|row| row.matched != 0);
        matched.map(move |row| Transaction { block: self, row })
    }

    fn transaction_at(self, row: u32) -> Option<Transaction<'a>> {
        self.rows().get(row as usize).map(|row| Transaction { block: self, row })
    }
}

/// A log of a transaction's receipt.
#[derive(Debug, Clone, Copy)]
pub struct Log<'a> {
    block: Block<'a>,
    row: &'a flat::Log,
}

impl<'a> Log<'a> {
    #[inline]
    fn row(self) -> &'a flat::Log {
        self.row
    }

    fields! {
        /// The contract that emitted it.
        address -> Address = |row| row.address.into();
        /// Its position among the block's logs.
        index -> u32 = |row| row.index.get();
        /// The hash of its transaction.
        transaction_hash -> B256 = |row| row.transaction_hash.into();
        /// Its transaction's position in the block.
        transaction_index -> u32 = |row| row.transaction_index.get();
    }

    /// Its block.
    #[inline]
    pub fn block(self) -> Block<'a> {
        self.block
    }

    /// Its transaction, if the input asks for [`log_transactions`](crate::Input::log_transactions).
    #[track_caller]
    pub fn transaction(self) -> Result<Transaction<'a>> {
        match self.block.transaction_at(self.row.transaction_row.get()) {
            Some(transaction) => Ok(transaction),
            None => {
                Err(Error::new("the log came without its transaction\nhelp: call `log_transactions()` on the input"))
            }
        }
    }

    /// Its zero to four topics.
    #[inline]
    pub fn topics(self) -> impl ExactSizeIterator<Item = B256> + 'a {
        self.row.topics.iter().take(self.row.topic_count.into()).map(B256::from)
    }

    /// Its data: the fields that are not indexed.
    #[inline]
    pub fn data(self) -> &'a [u8] {
        self.block.heap(self.row.data)
    }

    /// The event, if the log has its signature, its number of topics and valid data.
    ///
    /// Events can share a signature and differ in the rest, as ERC-20's and ERC-721's `Transfer` do.
    #[inline]
    pub fn decode<E: SolEvent>(self) -> Option<E> {
        let data = self.data();
        let fits = usize::from(self.row.topic_count) == E::TopicList::COUNT
            && (E::ANONYMOUS || self.has_signature(&E::SIGNATURE_HASH))
            && <E::DataTuple<'_>>::ENCODED_SIZE.is_none_or(|size| size == data.len());
        if !fits {
            return None;
        }
        // Early compilers left stray bits above an indexed address, so topics are masked, not validated.
        Some(E::new(E::decode_topics(self.topics()).ok()?, E::abi_decode_data_validate(data).ok()?))
    }

    #[inline]
    pub(crate) fn has_signature(self, signature: &B256) -> bool {
        // As two words, because comparing arrays calls `memcmp`, which goes byte by byte on wasm.
        let words = |hash: &[u8; 32]| zerocopy::transmute!(*hash);
        let ([a, b], [c, d]): ([u128; 2], [u128; 2]) = (words(&self.row.topics[0]), words(&signature.0));
        a == c && b == d && self.row.topic_count > 0
    }

    #[inline]
    pub(crate) fn enter(self) {
        place::enter(Place::Log { transaction: self.transaction_hash(), index: self.index() });
    }
}

/// A transaction with its receipt.
#[derive(Debug, Clone, Copy)]
pub struct Transaction<'a> {
    block: Block<'a>,
    row: &'a flat::Transaction,
}

impl<'a> Transaction<'a> {
    #[inline]
    fn row(self) -> &'a flat::Transaction {
        self.row
    }

    fields! {
        /// Its hash.
        hash -> B256 = |row| row.hash.into();
        /// Its position in the block.
        index -> u32 = |row| row.index.get();
        /// Its EIP-2718 type.
        kind -> u32 = |row| row.kind.get();
        /// Whether it succeeded. Receipts from before Byzantium do not say.
        succeeded -> Option<bool> = |row| (row.status != 0).then_some(row.status == 1);
        /// Its sender.
        from -> Address = |row| row.from.into();
        /// Its recipient. For a creation, the new contract.
        to -> Option<Address> = |row| row.to.get().map(Address::from);
        /// The sender's nonce.
        nonce -> u64 = |row| row.nonce.get();
        /// The wei that it sends.
        value -> U256 = |row| U256::from_be_bytes(row.value);
        /// The most gas that it could use.
        gas_limit -> u64 = |row| row.gas_limit.get();
        /// The gas that it used.
        gas_used -> u64 = |row| row.gas_used.get();
        /// What it paid per gas.
        gas_price -> Option<U256> = |row| row.gas_price.get().map(U256::from_be_bytes);
        /// Its fee cap, under EIP-1559.
        max_fee_per_gas -> Option<U256> = |row| row.max_fee_per_gas.get().map(U256::from_be_bytes);
        /// Its tip cap, under EIP-1559.
        max_priority_fee_per_gas -> Option<U256> = |row| row.max_priority_fee_per_gas.get().map(U256::from_be_bytes);
    }

    /// Its block.
    pub fn block(self) -> Block<'a> {
        self.block
    }

    /// Its calldata.
    pub fn input(self) -> &'a [u8] {
        self.block.heap(self.row.input)
    }

    /// The first four bytes of its calldata.
    pub fn selector(self) -> Option<Selector> {
        self.input().first_chunk().map(Selector::from)
    }

    /// Its arguments, if it calls the function `C`.
    pub fn decode<C: SolCall>(self) -> Option<C> {
        C::abi_decode_validate(self.input()).ok()
    }

    pub(crate) fn enter(self) {
        place::enter(Place::Transaction { hash: self.hash() });
    }
}
