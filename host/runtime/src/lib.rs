//! Runs WebAssembly plugins over streams.
//!
//! - [`Engine`] compiles a module into a [`Program`], whose steps run in a sandbox.
//! - [`Plugin`] feeds it from its inputs, and commits output, state and positions together.
//!   It has no thread and no clock of its own, so a simulation can drive it.
//! - [`Handle`] runs a plugin on a thread, and takes commands for it.
//!
//! This crate knows no chain. Chains come in through [`weir_stream::Chain`].

mod driver;
mod environment;
mod load;
mod logs;
mod manifest;
mod pipeline;
mod plugin;
mod program;
mod record;
mod sandbox;
mod state;

pub use driver::{Handle, Probation, Swapped};
pub use environment::{Callers, Environment};
pub use load::{Loaded, Wiring, module_digest};
pub use logs::{Level, LogLine, Logs};
pub use manifest::{Input, InputKind, Manifest};
pub use pipeline::{Assignment, Crew, Crews, Halt, Offer, Pace, Pipeline, Range, RemoteSteps, StatelessRun, Turn};
pub use plugin::{Plugin, Replayed};
pub use program::{Call, Caller, Fault, Guest, Invalidation, Item, Limits, Loader, Program, Settings, Step, Voided};
pub use record::{Build, Record, Version};
pub use sandbox::{Engine, MAX_MODULE_BYTES};
pub use state::{State, StatePage, StateQuery};
