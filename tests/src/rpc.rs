//! Chains and providers for the RPC tests.
