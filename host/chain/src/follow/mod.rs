//! Following a chain: blocks go in, in any order and from any number of feeds, and one stream comes out.
//!
//! - The [`ForkTree`] decides, and does no I/O.
//! - A [`Follower`] is the handle that feeds share. It passes the tree's decisions to a thread that
//!   makes them durable in groups, so that fetching never waits for the disk.

mod follower;
mod recorder;
mod tree;

pub use follower::{Body, Follower, IDLE_COMMIT, Options, follow};
pub use recorder::{OnForked, rewind};
pub use tree::{ForkError, ForkTree, Header, Placed, Step};
