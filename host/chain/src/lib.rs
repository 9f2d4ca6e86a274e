//! Chains: the fork tree, and the EVM block model with its views and filters.

pub mod evm;
pub mod follow;
