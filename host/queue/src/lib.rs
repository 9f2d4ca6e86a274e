//! Reaching NATS, and a work queue on JetStream.
//!
//! The queue only hands out work. A job is done once its result is in the archive, and the node that wants it
//! asks again until then. So a job that is lost, or run twice, costs only time.
//!
//! - A node keeps a [`Backlog`] of jobs, and takes their results in order.
//! - A worker [`serve`]s the queue.

mod address;
mod backlog;
mod queue;
mod worker;

pub use address::Address;
pub use backlog::{Backlog, Standing};
pub use queue::{Job, check};
pub use worker::serve;
