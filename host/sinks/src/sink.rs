//! The contract between the driver and a destination.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use weir_stream::{Cursor, Event, EventKind, Schema, secret};

use crate::Context;
use crate::config::Kind;
use crate::fault::Outcome;

/// Events to be written together: at most one invalidation, and then any messages.
pub struct Batch<'a> {
    pub events: &'a [Event],
    /// The place after the last event.
    pub cursor: &'a Cursor,
}

impl Batch<'_> {
    /// The first sequence that is void, and the cursor just after that news.
    pub fn cut(&self) -> Option<(u64, &Cursor)> {
        self.events.iter().find_map(|event| match &event.kind {
            EventKind::Invalidate(cut) => Some((cut.sequence, &event.cursor)),
            _ => None,
        })
    }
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

pub enum Written {
    /// All that was written so far is durable, with the batch's cursor.
    Committed,
    /// It is durable after [`Sink::flush`].
    Buffered,
    /// The sink was cancelled part of the way through, and has noted how far it came.
    Interrupted,
}

/// A connection to a destination, for one schema. After any fault it is dropped, and it may be dropped in mid-call.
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

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written>;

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

/// Reads a spec as connecting would, and reaches nothing.
pub fn check_spec(spec: &str) -> anyhow::Result<()> {
    match Kind::parse(secret::expand(spec)?.trim())? {
        (Kind::Postgres, url) => crate::postgres::configure(url).map(drop),
        (Kind::Mongo, url) => crate::mongo::read_url(url).map(drop).map_err(|fault| fault.error),
        (Kind::Nats, url) => crate::nats::read_url(url, "stream").map(drop),
        (Kind::Webhook | Kind::Function, url) => crate::http::read_url(url).map(drop),
        (Kind::Stdout | Kind::Null | Kind::Parquet, _) => Ok(()),
    }
}

pub async fn connect(cx: &Context, schema: &Arc<Schema>) -> Outcome<Box<dyn Sink>> {
    let spec = secret::expand(&cx.config.spec)?;
    let (kind, address) = Kind::parse(spec.trim())?;
    cx.config.options.check(kind)?;
    Ok(match kind {
        Kind::Stdout => Box::new(crate::stdout::Stdout::new(cx.json)),
        Kind::Null => Box::new(crate::null::Null),
        Kind::Postgres => Box::new(crate::postgres::Postgres::connect(cx, address, schema).await?),
        Kind::Mongo => Box::new(crate::mongo::Mongo::connect(cx, address, schema).await?),
        Kind::Parquet => Box::new(crate::parquet::Parquet::new(cx, address, schema)?),
        Kind::Nats => Box::new(crate::nats::Nats::connect(cx, address, schema).await?),
        Kind::Webhook | Kind::Function => {
            Box::new(crate::http::Http::new(cx, address, schema, kind == Kind::Function)?)
        }
    })
}
