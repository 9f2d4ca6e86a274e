//! Write weir plugins in Rust.
//!
//! A plugin is a function that declares tables and handlers:
//!
//! ```
//! use weir_sdk::prelude::*;
//!
//! sol! { event Deposit(address indexed owner, uint256 amount); }
//!
//! #[derive(Row)]
//! struct Deposits { block: u64, owner: Address, amount: U256 }
//!
//! #[weir_sdk::plugin]
//! fn deposits(plugin: &mut Plugin) {
//!     plugin.table::<Deposits>();
//!     plugin.chain().on_event(|Deposit { owner, amount }, log, cx| {
//!         cx.emit(&Deposits { block: log.block().number(), owner, amount })
//!     });
//! }
//! ```
//!
//! Each step (one block, or one pushed request) runs in a fresh instance, which calls that function again. So keep
//! it cheap, and keep what must last in [`state`], which the host rolls back on a reorg along with the rows.
//!
//! | To | See |
//! |---|---|
//! | declare tables, params and the reorg hook | [`Plugin`] |
//! | read a chain, another plugin or pushed JSON | [`Input`] |
//! | write rows | [`Context`], [`row`] |
//! | read blocks, logs, transactions and traces | [`evm`] |
//! | call contracts | [`eth_call`] |
//! | test under `cargo test` | `testing` |

mod chain;
mod context;
mod error;
pub mod eth_call;
pub mod evm;
mod export;
pub mod filter;
mod host;
mod input;
mod invalidation;
mod param;
mod place;
mod plugin;
pub mod row;
pub mod state;
#[cfg(not(target_family = "wasm"))]
pub mod testing;
mod value;

pub use alloy_primitives as primitives;
pub use alloy_sol_types as sol_types;
pub use chain::{LogRoute, Route};
pub use context::Context;
pub use error::{Error, Result};
pub use input::{Input, JsonRoute};
pub use invalidation::Invalidation;
pub use param::Param;
pub use plugin::Plugin;
pub use serde_json as json;
pub use value::{BigInt, Timestamp};
pub use weir_sdk_macros::plugin;

/// What most plugins use.
pub mod prelude {
    pub use alloy_primitives::{Address, B256, Bytes, FixedBytes, I256, U256, address, b256};
    pub use serde_json::{Value as Json, json};

    pub use crate::evm::{Block, Call, Change, Log, Transaction};
    pub use crate::filter::{CallFilter, LogFilter, TransactionFilter};
    pub use crate::row::Row;
    pub use crate::state::{Map, Stored, Sums};
    pub use crate::{BigInt, Context, Error, Plugin, Result, Timestamp, bail, eth_call, sol};
}

/// Declares events and functions in Solidity, as alloy's [`sol!`](sol_types::sol) does.
#[macro_export]
macro_rules! sol {
    ($($solidity:tt)*) => {
        $crate::sol_types::sol! {
            #![sol(alloy_sol_types = $crate::sol_types)]
            $($solidity)*
        }
    };
}

/// For the macros only.
#[doc(hidden)]
pub mod internal {
    pub use weir_abi::wire::Fields;

    pub use crate::export::Definition;

    #[allow(missing_docs, clippy::too_many_arguments)]
    pub mod bindings {
        wit_bindgen::generate!({
            path: "../../wit/plugin.wit",
            pub_export_macro: true,
            default_bindings_module: "::weir_sdk::internal::bindings",
        });
    }
}

use internal::bindings::weir::plugin::types as wit;
