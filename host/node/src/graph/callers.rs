//! Where a plugin's `eth-call`s go.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_util::sync::CancellationToken;
use weir_runtime::{Caller, Callers, Record};
use weir_sources::EthCaller;
use weir_stream::{BlockRef, Store};

use super::{Entry, SourceRecord, owner};

struct RpcCaller(Arc<EthCaller>);

impl Caller for RpcCaller {
    fn call(
        &self,
        block: &BlockRef,
        requests: &[([u8; 20], Vec<u8>)],
        stop: &CancellationToken,
    ) -> Result<Vec<Result<Vec<u8>, Vec<u8>>>> {
        self.0.call(block, requests, stop)
    }
}

/// A plugin's calls go to the endpoint of the one RPC source upstream of it.
pub fn callers(store: Store) -> Arc<Callers> {
    Arc::new(move |inputs| {
        let (mut pending, mut found) = (inputs.to_vec(), BTreeMap::new());
        while let Some(stream) = pending.pop() {
            if let Some(plugin) = Record::find(&store, owner(&stream))? {
                pending.extend(plugin.live.inputs);
            } else if let Some(source) =
                SourceRecord::find(&store, owner(&stream))?.filter(|source| !crate::push::is_push(&source.config))
            {
                let caller = weir_sources::eth_caller(&source.config, &store, source.space)?;
                found.extend(caller.map(|caller| (source.name, Arc::new(RpcCaller(caller)) as Arc<dyn Caller>)));
            }
        }
        ensure!(found.len() < 2, "eth-call needs one chain, but it reads from several evm-rpc sources");
        found.into_values().next().context("eth-call needs an evm-rpc source among its inputs")
    })
}
