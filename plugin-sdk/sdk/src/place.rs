//! Which log, transaction or record is being handled, for errors and panics to name.

use std::cell::Cell;
use std::panic::Location;

use alloy_primitives::B256;

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Step,
    Transaction { hash: B256 },
    Log { transaction: B256, index: u32 },
    Record { input: &'static str, sequence: u64, index: usize },
}

thread_local! {
    static CURRENT: Cell<Place> = const { Cell::new(Place::Step) };
}

#[inline]
pub(crate) fn enter(place: Place) {
    CURRENT.set(place);
}

/// The message, followed by a line each for the source and for what is being handled.
#[cold]
pub(crate) fn describe(message: &str, location: Option<&Location<'_>>) -> String {
    let source = location.map(|location| format!("\n  at {location}")).unwrap_or_default();
    let handling = match CURRENT.get() {
        Place::Step => String::new(),
        Place::Transaction { hash } => format!("\n  in transaction {hash}"),
        Place::Log { transaction, index } => format!("\n  in log {index} of transaction {transaction}"),
        Place::Record { input, sequence, index } => {
            format!("\n  in record {index} of message {sequence} of input `{input}`")
        }
    };
    format!("{message}{source}{handling}")
}
