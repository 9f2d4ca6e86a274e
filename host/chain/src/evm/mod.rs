//! Ethereum and the chains like it.
