//! The weir node.
