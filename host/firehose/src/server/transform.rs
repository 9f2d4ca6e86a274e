//! Firehose's Ethereum transforms, as weir's own filters.

use std::sync::Arc;

use alloy_primitives::FixedBytes;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message as _;
use tonic::Status;
use weir_abi::wire::{Field, Fields};
use weir_chain::evm::{self, CallFilter, Evm, FilterSpec, LogFilter};
use weir_stream::{Filter, Message, Schema};

use crate::pb::Any;
use crate::pb::transform::{CombinedFilter, MultiCallToFilter, MultiLogFilter};

pub enum Transform {
    Whole,
    HeaderOnly,
    Filter {
        /// Passes every block.
        pruning: Arc<dyn Filter>,
        /// Passes only those that match, and is for history. `None` if the client wants every header.
        skipping: Option<Arc<dyn Filter>>,
    },
}

impl Transform {
    /// As in Firehose, of several transforms the last counts.
    pub fn new(transforms: &[Any], stream: &Schema) -> Result<Self, Status> {
        if !transforms.is_empty() && stream.payload_type != evm::PAYLOAD_TYPE {
            return Err(Status::unimplemented(format!("there are no transforms for `{}`", stream.payload_type)));
        }
        transforms.iter().try_fold(Self::Whole, |_, transform| Self::parse(transform, stream).map_err(super::invalid))
    }

    fn parse(transform: &Any, stream: &Schema) -> Result<Self> {
        let (name, value) = (transform.type_name(), transform.value.clone());
        let items = |field| if let Ok((_, Field::Bytes(entry))) = field { 1 + Fields(entry).count() } else { 1 };
        FilterSpec::check_items(Fields(&value).map(items).sum())?;
        let filter = match name.strip_prefix("sf.ethereum.transform.v1.") {
            Some("HeaderOnly") => return Ok(Self::HeaderOnly),
            Some("CombinedFilter") => CombinedFilter::decode(value)?,
            Some("MultiLogFilter") => {
                CombinedFilter { log_filters: MultiLogFilter::decode(value)?.log_filters, ..Default::default() }
            }
            Some("MultiCallToFilter") => {
                CombinedFilter { call_filters: MultiCallToFilter::decode(value)?.call_filters, ..Default::default() }
            }
            _ => bail!(
                "`{name:.200}` is not a transform\nhelp: use CombinedFilter, MultiLogFilter, MultiCallToFilter or HeaderOnly"
            ),
        };
        let mut spec = FilterSpec::default();
        for entry in &filter.log_filters {
            ensure!(entry != &Default::default(), "a log filter needs an address or an event signature");
            let (addresses, topics) =
                (sized("address", &entry.addresses)?, sized("signature", &entry.event_signatures)?);
            spec.logs.push(LogFilter { addresses, topics: vec![topics] });
        }
        for entry in &filter.call_filters {
            ensure!(entry != &Default::default(), "a call filter needs an address or a signature");
            let (addresses, selectors) = (sized("address", &entry.addresses)?, sized("signature", &entry.signatures)?);
            spec.calls.push(CallFilter { addresses, selectors });
        }
        ensure!(filter != CombinedFilter::default(), "the filter selects nothing");
        let spec = spec.canonical();
        spec.check_entries()?;
        let skipping = (!filter.send_all_block_headers).then(|| Evm::pruning_filter(&spec, stream)).transpose()?;
        Ok(Self::Filter { pruning: Evm::pruning_filter(&FilterSpec { every_block: true, ..spec }, stream)?, skipping })
    }

    pub fn skipping(&self) -> Option<&Arc<dyn Filter>> {
        match self {
            Self::Filter { skipping, .. } => skipping.as_ref(),
            _ => None,
        }
    }

    pub fn apply(&self, mut message: Message) -> Result<Message> {
        match self {
            Self::Whole => {}
            Self::HeaderOnly => message.payload = evm::header_only(&message.payload)?,
            Self::Filter { pruning, .. } => _ = pruning.apply(&mut message)?,
        }
        Ok(message)
    }
}

fn sized<const N: usize>(what: &str, values: &[Bytes]) -> Result<Vec<FixedBytes<N>>> {
    let fixed = |value: &Bytes| {
        value[..].try_into().ok().with_context(|| format!("a filter's {what} has {} bytes, and not {N}", value.len()))
    };
    values.iter().map(fixed).collect()
}
