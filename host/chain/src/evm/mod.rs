//! Ethereum and the chains like it, whose blocks are `sf.ethereum.type.v2.Block`.
//!
//! Blocks are read on the wire, a field at a time. Nothing here decodes or re-encodes a whole one.

mod changes;
mod filter;
mod matcher;
mod prune;
mod rows;
mod spec;
mod wire;

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use weir_stream::{Chain, Filter, Message, Schema};

pub use matcher::Matcher;
pub use prune::{header_only, payload_of_view};
pub use rows::header;
pub use spec::{Address, CallFilter, Detail, FilterSpec, LogFilter, Selector, Topic, TransactionFilter};
/// The generated types of `sf.ethereum.type.v2`, for code that makes blocks.
pub use substreams_ethereum_core::pb::eth::v2 as model;
pub use weir_abi::evm::PAYLOAD_TYPE;
pub use wire::detail_of;

use crate::keys::{Key, Keyed, Query};
use filter::{Output, Selection};

/// The `weir.evm.v1` messages.
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/weir.evm.v1.rs"));
}

pub struct Evm;

impl Evm {
    /// As [`Chain::client_filter`], for a filter that is already parsed.
    pub fn pruning_filter(spec: &FilterSpec, stream: &Schema) -> Result<Arc<dyn Filter>> {
        Ok(Arc::new(Selection::new(spec, stream, Output::Payload)?))
    }
}

impl Chain for Evm {
    fn payload_type(&self) -> &'static str {
        PAYLOAD_TYPE
    }

    fn view(&self, payload: &[u8]) -> Result<Bytes> {
        rows::stored_view(payload)
    }

    fn canonical_filter(&self, json: &str) -> Result<String> {
        Ok(FilterSpec::parse(json)?.to_json())
    }

    fn plugin_filter(&self, json: &str, stream: &Schema) -> Result<Arc<dyn Filter>> {
        Ok(Arc::new(Selection::new(&FilterSpec::parse(json)?, stream, Output::Rows)?))
    }

    fn client_filter(&self, json: &str, stream: &Schema) -> Result<Arc<dyn Filter>> {
        Self::pruning_filter(&FilterSpec::parse(json)?, stream)
    }
}

impl Keyed for Evm {
    fn keys(&self, message: &Message, keys: &mut Vec<Key>) -> Result<()> {
        filter::block_keys(message, keys)
    }

    fn query<'a>(&self, filter: &'a dyn Filter) -> Option<&'a Query> {
        (filter as &dyn Any).downcast_ref::<Selection>()?.query.as_ref()
    }
}
