//! The traits through which a chain and an archive plug into streams.

use std::{any::Any, sync::Arc};

use anyhow::Result;
use bytes::Bytes;

use crate::{Message, Parts, Schema};

/// All that streams and the plugin host know of a chain.
pub trait Chain: Send + Sync {
    /// The protobuf name of its blocks.
    fn payload_type(&self) -> &'static str;

    /// Makes the view that is stored beside a payload.
    fn view(&self, payload: &[u8]) -> Result<Bytes>;

    /// One spelling for all the ways to write a filter.
    fn canonical_filter(&self, json: &str) -> Result<String> {
        Ok(json.into())
    }

    /// A filter that puts a plugin's input in each matching message's view.
    /// It fails if `json` is wrong, or asks for more than `stream` covers.
    fn plugin_filter(&self, json: &str, stream: &Schema) -> Result<Arc<dyn Filter>>;

    /// A filter for a client. It leaves in each matching message's payload only the
    /// transactions that match, and in its view what matched within them.
    fn client_filter(&self, json: &str, stream: &Schema) -> Result<Arc<dyn Filter>>;
}

/// Picks the messages of a subscription, and narrows them.
pub trait Filter: Any + Send + Sync {
    /// What [`Filter::apply`] reads.
    fn parts(&self) -> Parts;

    /// Says whether the reader gets this message, and may rewrite its payload and view.
    fn apply(&self, message: &mut Message) -> Result<bool>;
}

/// Holds final messages that have left the store.
pub trait Archive: Send + Sync {
    /// Returns at least one message, in order, starting at `from`. It may block.
    ///
    /// Given a filter, it may leave out messages that cannot match, even at `from`,
    /// as long as the last one returned tells how far it looked.
    fn read(&self, from: u64, parts: Parts, filter: Option<&dyn Filter>) -> Result<Vec<Message>>;
}
