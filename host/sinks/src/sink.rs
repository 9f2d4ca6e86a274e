//! The contract between the driver and a destination.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use weir_stream::{Cursor, Event, Schema, secret};

use crate::Context;
use crate::config::Kind;
use crate::fault::{Outcome, halt};

/// Events to be written together: at most one invalidation, and then any messages.
pub struct Batch<'a> {
    /// Fits every message here.
    pub schema: &'a Arc<Schema>,
    pub events: &'a [Event],
    /// The place after the last event.
    pub cursor: &'a Cursor,
}

/// How a destination likes to be fed.
#[derive(Clone, Copy)]
pub struct Pace {
    /// A batch ends with the message that passes this size.
    pub batch_bytes: usize,
    /// Batches that are not full start at least this far apart.
    pub interval: Duration,
    /// How long a write may stay in the sink's buffer.
    pub buffer_for: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { batch_bytes: 1 << 20, interval: Duration::ZERO, buffer_for: Duration::ZERO }
    }
}

/// A connection to a destination. After any fault it is dropped, and it may be dropped in mid-call.
#[async_trait]
pub trait Sink: Send {
    fn pace(&self) -> Pace {
        Pace::default()
    }

    /// What [`Sink::open`] would answer. It changes nothing.
    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        Ok(None)
    }

    /// Takes the destination, and returns the cursor that was last committed.
    /// It is asked after every fault too, since a commit that seemed to fail may have landed.
    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        Ok(None)
    }

    /// Says whether all that was written so far is now durable, with the batch's cursor.
    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<bool>;

    /// Makes durable what [`Sink::write`] kept in a buffer.
    async fn flush(&mut self) -> Outcome {
        Ok(())
    }

    /// Removes what this sink wrote, and its cursor.
    async fn reset(&mut self) -> Outcome {
        Ok(())
    }

    /// Lets another writer continue from the cursor.
    async fn release(&mut self) -> Outcome {
        Ok(())
    }
}

pub fn kind(cx: &Context) -> Outcome<Kind> {
    Ok(Kind::parse(secret::expand(&cx.config.spec)?.trim())?.0)
}

pub async fn connect(cx: &Context) -> Outcome<Box<dyn Sink>> {
    let spec = secret::expand(&cx.config.spec)?;
    let (kind, _address) = Kind::parse(spec.trim())?;
    cx.config.options.check(kind)?;
    Ok(match kind {
        Kind::Stdout => Box::new(crate::stdout::Stdout::new(cx.json)),
        Kind::Null => Box::new(crate::null::Null),
        _ => halt!("this build has no such sink"),
    })
}
