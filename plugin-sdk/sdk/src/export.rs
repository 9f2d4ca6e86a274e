//! The module's three exports.

use crate::internal::bindings::Guest;
use crate::{Plugin, host, place, wit};

/// What `#[plugin]` says about the crate.
pub trait Definition {
    /// The crate's name.
    const NAME: &'static str;
    /// The crate's version.
    const VERSION: &'static str;
    /// The function that declares the plugin.
    const DEFINE: fn(&mut Plugin);
}

fn start<D: Definition>() -> Plugin {
    // A trap carries no text, so the panic goes to the log, where the host finds it.
    std::panic::set_hook(Box::new(|panic| {
        let message = format!("panicked: {}", panic.payload_as_str().unwrap_or("with no message"));
        host::write(host::Level::Error, &place::describe(&message, panic.location()));
    }));
    Plugin::new(D::DEFINE)
}

impl<D: Definition> Guest for D {
    fn describe(params: Vec<(String, String)>) -> Result<wit::Manifest, String> {
        start::<D>().describe(D::NAME, D::VERSION, params).map_err(|error| error.report())
    }

    fn process(batch: wit::Batch) -> Result<Vec<u8>, String> {
        start::<D>().process(&batch).map_err(|error| error.report())
    }

    fn invalidate(invalidation: wit::Invalidation) -> Result<Vec<u8>, String> {
        start::<D>().invalidate(&invalidation).map_err(|error| error.report())
    }
}
