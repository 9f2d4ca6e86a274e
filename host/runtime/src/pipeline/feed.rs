//! One input of a plugin: a subscription, and the messages read from it that no step has used.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result};
use weir_stream::{Cut, EventKind, Filter, Message, Options, Schema, Start, Status, Stream, Subscription};

use super::merge::Front;
use crate::{Environment, Input};

/// How far an input has been used.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Place {
    /// Every cut up to this epoch has been applied.
    #[prost(uint64, tag = "1")]
    pub epoch: u64,
    #[prost(uint64, tag = "2")]
    pub position: u64,
}

pub struct Feed {
    pub stream: Stream,
    /// As of the last read. Its finality and roots describe what has been read.
    pub status: Arc<Status>,
    pub queue: VecDeque<Message>,
    input: Input,
    from_block: Option<u64>,
    epoch: u64,
    /// Where to subscribe, while there is no subscription.
    restart: u64,
    subscription: Option<Subscription>,
    filter: Option<(Arc<Schema>, Arc<dyn Filter>)>,
    has_more: bool,
}

impl Feed {
    pub fn new(stream: Stream, input: Input, from_block: Option<u64>, place: Place) -> Self {
        Self {
            status: stream.status(),
            stream,
            queue: VecDeque::new(),
            input,
            from_block,
            epoch: place.epoch,
            restart: place.position,
            subscription: None,
            filter: None,
            has_more: true,
        }
    }

    pub fn place(&self) -> Place {
        let read = self.subscription.as_ref().map_or(self.restart, |subscription| subscription.cursor().position);
        Place { epoch: self.epoch, position: self.queue.front().map_or(read, |next| next.sequence) }
    }

    /// Forgets what was read, and goes on from `position`.
    pub fn restart_at(&mut self, position: u64) {
        self.queue.clear();
        (self.subscription, self.restart, self.has_more) = (None, position, true);
    }

    /// Says that the cut which [`Feed::refresh`] returned has been applied.
    pub fn accept(&mut self, cut: &Cut) {
        self.restart_at(self.place().position.min(cut.sequence));
        self.epoch = self.status.epoch;
    }

    /// Whether a refresh would read messages that are already stored.
    pub fn wants_reading(&self) -> bool {
        self.has_more && self.queue.is_empty()
    }

    pub fn front(&self) -> Front<'_> {
        static START: weir_stream::Mark = weir_stream::Mark { block: None, time: 0 };
        let progress = self.subscription.as_ref().map_or(&START, |subscription| &subscription.cursor().progress);
        Front { queue: &self.queue, progress, has_more: self.has_more }
    }

    /// Looks at the stream again, and reads on if the queue is empty.
    /// A cut is returned again and again until it is accepted.
    pub fn refresh(&mut self, environment: &Environment) -> Result<Option<Cut>> {
        loop {
            let (status, cut) = self.stream.cut_since(self.epoch)?;
            self.status = status;
            if cut.is_some() {
                return Ok(cut);
            }
            if !self.queue.is_empty() {
                self.has_more =
                    self.subscription.as_ref().is_none_or(|reader| reader.cursor().position < self.status.length);
                return Ok(None);
            }
            let before = self.place().position;
            let mut subscription = self.subscribe(environment)?;
            self.restart = before;
            let batch = subscription.poll()?;
            // The stream changed between the two looks, so the batch may not follow from the first.
            if batch.cut.is_some() || !Arc::ptr_eq(&batch.status.schema, &self.status.schema) {
                continue;
            }
            self.has_more = subscription.cursor().position < batch.status.length;
            (self.status, self.subscription) = (batch.status, Some(subscription));
            self.queue.extend(batch.events.into_iter().filter_map(|event| match event.kind {
                EventKind::Data { message, .. } => Some(Message { payload: bytes::Bytes::new(), ..message }),
                _ => None,
            }));
            return Ok(None);
        }
    }

    /// Takes the subscription, or makes one if there is none or the schema has changed.
    fn subscribe(&mut self, environment: &Environment) -> Result<Subscription> {
        let Place { epoch, position } = self.place();
        let schema = &self.status.schema;
        let filter = match self.filter.as_ref().filter(|(made_for, _)| Arc::ptr_eq(made_for, schema)) {
            Some((_, filter)) => match self.subscription.take() {
                Some(subscription) => return Ok(subscription),
                None => filter.clone(),
            },
            None => self
                .input
                .filter(schema, &environment.chains)
                .with_context(|| format!("stream `{}` does not fit input `{}`", self.stream.name(), self.input.name))?,
        };
        self.filter = Some((schema.clone(), filter.clone()));
        self.restart_at(position);
        Ok(self.stream.subscribe(Options {
            start: Start::Position { epoch, position },
            from_block: self.from_block,
            filter: Some(filter),
            batch_bytes: environment.pace.read_bytes,
            ..Options::default()
        })?)
    }
}
