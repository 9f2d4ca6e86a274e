//! Stateless plugins on workers. A source's ranges are in `weir_sources`.
//!
//! ```text
//! results/plugins/TASK/task                  the module, its settings and its schemas
//! results/plugins/TASK/FIRST-LAST.DIGEST     the records of those messages
//! ```
//!
//! Each name is made of all that the content depends on, so any node can use any worker's result.

mod crew;
mod job;

pub use crew::Crews;
pub use job::{PLUGIN_JOB, PluginWorker};
