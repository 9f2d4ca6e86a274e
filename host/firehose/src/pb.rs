//! The Firehose-compatible messages and services.

use bytes::Bytes;

/// For gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sf.bin"));

const TYPE_PREFIX: &str = "type.googleapis.com/";

pub mod bstream {
    include!(concat!(env!("OUT_DIR"), "/sf.bstream.v1.rs"));
}

pub mod firehose {
    include!(concat!(env!("OUT_DIR"), "/sf.firehose.v2.rs"));
}

pub mod transform {
    include!(concat!(env!("OUT_DIR"), "/sf.ethereum.transform.v1.rs"));
}

/// `google.protobuf.Any`, with a value that is shared rather than copied.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

impl Any {
    pub fn new(type_name: &str, value: impl Into<Bytes>) -> Self {
        Self { type_url: type_url(type_name), value: value.into() }
    }

    pub fn type_name(&self) -> &str {
        type_name(&self.type_url)
    }
}

pub(crate) fn type_url(name: &str) -> String {
    format!("{TYPE_PREFIX}{name}")
}

pub(crate) fn type_name(url: &str) -> &str {
    url.rsplit_once('/').map_or(url, |(_, name)| name)
}
