//! Chains: the fork tree, and the EVM block model with its views and filters.

use std::sync::Arc;

use weir_stream::Chain;

pub mod evm;
pub mod follow;
pub mod keys;
pub mod objects;

/// The chains whose blocks weir can look into. Blocks of any other type pass as bytes.
pub fn chains() -> Vec<Arc<dyn Chain>> {
    vec![Arc::new(evm::Evm)]
}

/// The chain that has blocks of this protobuf type.
pub fn chain(payload_type: &str) -> Option<Arc<dyn Chain>> {
    chains().into_iter().find(|chain| chain.payload_type() == payload_type)
}

/// How to index blocks of this protobuf type.
pub fn keyed(payload_type: &str) -> Option<&'static dyn keys::Keyed> {
    (payload_type == evm::PAYLOAD_TYPE).then_some(&evm::Evm)
}
