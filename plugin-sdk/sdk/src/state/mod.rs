//! What a plugin keeps from one step to the next. The host stores it, and rolls it back on a reorg.
//!
//! ```
//! use weir_sdk::prelude::*;
//!
//! const NAMES: Map<Address, String> = Map::new("names");
//! const SPENT: Sums<Address> = Sums::new("spent");
//!
//! NAMES.set(&Address::ZERO, &"nobody".into());
//! assert_eq!(NAMES.get(&Address::ZERO)?.as_deref(), Some("nobody"));
//! SPENT.add(&Address::ZERO, U256::from(5));
//! assert_eq!(SPENT.subtract(&Address::ZERO, 7).to_string(), "-2");
//! # Ok::<(), Error>(())
//! ```
//!
//! An entry's key is its collection's name, a `/`, and the [`Stored`] key, in at most 1,024 bytes.
//! A plugin that uses no state runs its steps in parallel.

mod stored;

use std::cell::Cell;
use std::marker::PhantomData;

use alloy_primitives::{Signed, Uint};
pub use stored::Stored;
pub use weir_sdk_macros::Stored;

use crate::value::{signed_from_bytes, widen, with_shortest};
use crate::{BigInt, Error, Result, host};

const SCAN_PAGE: u32 = 256;

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
struct Collection(&'static str);

impl Collection {
    const fn new(name: &'static str) -> Self {
        let mut rest = name.as_bytes();
        while let [first, others @ ..] = rest {
            assert!(*first != b'/', "the name of a state collection cannot contain `/`");
            rest = others;
        }
        Self(name)
    }

    /// Calls `action` with a buffer that holds the entry's full key.
    #[inline]
    fn with_key<T>(self, key: &impl Stored, action: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut buffer = SCRATCH.take();
        buffer.clear();
        buffer.extend_from_slice(self.0.as_bytes());
        buffer.push(b'/');
        key.store(&mut buffer);
        let result = action(&mut buffer);
        SCRATCH.set(buffer);
        result
    }

    fn load<T: Stored>(self, mut bytes: &[u8]) -> Result<T> {
        T::load(&mut bytes).filter(|_| bytes.is_empty()).ok_or_else(|| self.unfit())
    }

    fn load_sum(self, bytes: &[u8]) -> Result<BigInt> {
        signed_from_bytes(bytes).ok_or_else(|| self.unfit())
    }

    #[cold]
    fn unfit(self) -> Error {
        Error::plain(format!(
            "an entry of state `{}` was stored as another type\n\
             help: raise `plugin.state_version(…)`, and load the plugin with --replay",
            self.0
        ))
    }

    fn scan<K: Stored, V>(
        self,
        prefix: &impl Stored,
        load: fn(Self, &[u8]) -> Result<V>,
    ) -> impl Iterator<Item = Result<(K, V)>> {
        let prefix = self.with_key(prefix, |key| key.clone());
        let mut after: Option<Vec<u8>> = None;
        let pages = std::iter::from_fn(move || {
            let page = host::scan(&prefix, after.as_deref(), SCAN_PAGE);
            after = Some(page.last()?.0.clone());
            Some(page)
        });
        pages.flatten().map(move |(key, value)| Ok((self.load(&key[self.0.len() + 1..])?, load(self, &value)?)))
    }
}

/// Typed entries under one name. A `Map<(), V>` holds a single value.
pub struct Map<K, V>(Collection, PhantomData<fn(K) -> V>);

impl<K, V> Clone for Map<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Map<K, V> {}

impl<K: Stored, V: Stored> Map<K, V> {
    /// The name must be unique among the plugin's collections.
    pub const fn new(name: &'static str) -> Self {
        Self(Collection::new(name), PhantomData)
    }

    /// The value at `key`.
    #[inline]
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        self.0.with_key(key, |key| host::get(key)).map(|bytes| self.0.load(&bytes)).transpose()
    }

    /// Whether `key` has a value.
    #[inline]
    pub fn contains(&self, key: &K) -> bool {
        self.0.with_key(key, |key| host::get(key)).is_some()
    }

    /// Adds or replaces an entry.
    #[inline]
    pub fn set(&self, key: &K, value: &V) {
        self.0.with_key(key, |buffer| {
            let key_length = buffer.len();
            value.store(buffer);
            host::set(&buffer[..key_length], &buffer[key_length..]);
        });
    }

    /// Removes an entry, if there is one.
    pub fn delete(&self, key: &K) {
        self.0.with_key(key, |key| host::delete(key));
    }

    /// Every entry, in key order.
    pub fn entries(&self) -> impl Iterator<Item = Result<(K, V)>> {
        self.0.scan(&(), Collection::load)
    }
}

impl<A: Stored, B: Stored, V: Stored> Map<(A, B), V> {
    /// The entries whose key starts with `first`, in key order.
    pub fn entries_of(&self, first: &A) -> impl Iterator<Item = Result<((A, B), V)>> {
        self.0.scan(first, Collection::load)
    }
}

/// Running totals that start at zero. The host does the adding, which takes one call where a [`Map`] takes two.
pub struct Sums<K>(Collection, PhantomData<fn(K)>);

impl<K: Stored> Sums<K> {
    /// The name must be unique among the plugin's collections.
    pub const fn new(name: &'static str) -> Self {
        Self(Collection::new(name), PhantomData)
    }

    /// Adds to a total, and returns the new one.
    #[inline]
    pub fn add(&self, key: &K, amount: impl Amount) -> BigInt {
        let sum = self.0.with_key(key, |key| with_shortest(amount.to_bigint(), |delta| host::add(key, delta)));
        signed_from_bytes(&sum).expect("the host's sums have at most 512 bits")
    }

    /// Subtracts from a total, and returns the new one.
    #[inline]
    pub fn subtract(&self, key: &K, amount: impl Amount) -> BigInt {
        self.add(key, -amount.to_bigint())
    }

    /// The total at `key`.
    pub fn get(&self, key: &K) -> Result<BigInt> {
        self.0.load_sum(&self.0.with_key(key, |key| host::get(key)).unwrap_or_default())
    }

    /// Forgets a total.
    pub fn delete(&self, key: &K) {
        self.0.with_key(key, |key| host::delete(key));
    }

    /// Every total, in key order.
    pub fn entries(&self) -> impl Iterator<Item = Result<(K, BigInt)>> {
        self.0.scan(&(), Collection::load_sum)
    }
}

/// An integer that [`Sums`] can add.
pub trait Amount {
    /// The same value.
    fn to_bigint(self) -> BigInt;
}

impl<const BITS: usize, const LIMBS: usize> Amount for Uint<BITS, LIMBS> {
    #[inline]
    fn to_bigint(self) -> BigInt {
        const { assert!(BITS < 512, "an unsigned amount has under 512 bits") };
        BigInt::from_raw(Uint::from_limbs_slice(self.as_limbs()))
    }
}

impl<const BITS: usize, const LIMBS: usize> Amount for Signed<BITS, LIMBS> {
    #[inline]
    fn to_bigint(self) -> BigInt {
        widen(self)
    }
}

macro_rules! amounts {
    ($($type:ty),*) => {$(
        impl Amount for $type {
            #[inline]
            fn to_bigint(self) -> BigInt {
                BigInt::unchecked_from(self)
            }
        }
    )*};
}

amounts!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128);
