//! Read-only calls to contracts, as they stand at the end of the step's block.
//!
//! The plugin must declare [`uses_eth_call`](crate::Plugin::uses_eth_call). The host caches answers and retries
//! network failures, so a call fails only for a reason that lies in the contract.

use std::fmt;

use alloy_primitives::{Address, Bytes};
use alloy_sol_types::SolCall;

use crate::host;

/// Why a contract gave no value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CallError {
    /// It reverted with this data.
    Reverted(Bytes),
    /// It returned this, which is not of the function's type. An account with no code returns nothing.
    Unexpected(Bytes),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reverted(data) => write!(f, "the call reverted with {data}"),
            Self::Unexpected(data) => write!(f, "the call returned {data}, which is not of the function's type"),
        }
    }
}

impl std::error::Error for CallError {}

/// Calls one function, which [`sol!`](crate::sol) declares.
pub fn call<C: SolCall>(contract: Address, function: &C) -> Result<C::Return, CallError> {
    let mut batch = Batch::new();
    let pending = batch.add(contract, function);
    batch.run().take(pending)
}

/// Calls that go to the endpoint together.
#[derive(Default)]
pub struct Batch(Vec<host::Request>);

/// The place of one call's answer among a batch's.
pub struct Pending<C>(usize, std::marker::PhantomData<C>);

/// What a [`Batch`] returned.
pub struct Answers(Vec<Result<Vec<u8>, Vec<u8>>>);

impl Batch {
    /// No calls yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call.
    pub fn add<C: SolCall>(&mut self, contract: Address, function: &C) -> Pending<C> {
        self.0.push(host::Request { to: contract.to_vec(), data: function.abi_encode() });
        Pending(self.0.len() - 1, std::marker::PhantomData)
    }

    /// Makes the calls.
    pub fn run(self) -> Answers {
        Answers(if self.0.is_empty() { Vec::new() } else { host::call(&self.0) })
    }
}

impl Answers {
    /// Decodes the answer to one call of this batch.
    pub fn take<C: SolCall>(&mut self, call: Pending<C>) -> Result<C::Return, CallError> {
        match std::mem::replace(&mut self.0[call.0], Ok(Vec::new())) {
            Ok(data) => C::abi_decode_returns_validate(&data).map_err(|_| CallError::Unexpected(data.into())),
            Err(data) => Err(CallError::Reverted(data.into())),
        }
    }
}
