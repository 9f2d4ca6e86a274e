//! `nats://` publishes a stream's events to JetStream, one a message, in order.
//!
//! Each message has its cursor and its writer, so the last one says where to go on. Retention may take that
//! message away, so the store notes the cursor too, after the acks.

mod subject;

use std::sync::Arc;

use anyhow::Context as _;
use async_nats::jetstream::message::PublishMessage;
use async_trait::async_trait;
use prost::Message as _;
use weir_stream::{Area, Cursor, Cut, Digest, Error, Event, EventKind, Schema, json};

use self::subject::{Letter, Subject, Tail};
use crate::Context;
use crate::fault::{Outcome, halt};
use crate::sink::{Batch, Sink, Written};

pub use self::subject::read_url;

/// The key names the format.
const KEY: &[u8] = b"nats-1";
const CURSOR: &str = "Weir-Cursor";
const WRITER: &str = "Weir-Writer";
/// How many messages are sent before their acks are awaited.
const IN_FLIGHT: usize = 256;

/// Where the sink stood when JetStream's stream ended at `sequence`.
#[derive(Clone, PartialEq, prost::Message)]
struct Note {
    #[prost(uint64, tag = "1")]
    sequence: u64,
    #[prost(string, optional, tag = "2")]
    cursor: Option<String>,
    /// A note says nothing of another subject.
    #[prost(string, tag = "3")]
    subject: String,
}

pub struct Nats {
    cx: Context,
    schema: Arc<Schema>,
    subject: Subject,
    note: Note,
}

impl Nats {
    pub async fn connect(cx: &Context, url: &str, schema: &Arc<Schema>) -> Outcome<Self> {
        let subject = Subject::connect(url, cx.stream.name()).await?;
        let stored = cx.stream.store().get(Area::Meta, &cx.space.key(KEY))?;
        let note = Note::decode(stored.unwrap_or_default()).map_err(Error::from)?;
        let note = if note.subject == subject.name() {
            note
        } else {
            Note { subject: subject.name().into(), ..Note::default() }
        };
        Ok(Self { cx: cx.clone(), schema: schema.clone(), subject, note })
    }

    fn id(&self) -> String {
        format!("{:016x}", self.cx.space.0)
    }

    fn writer_of<'a>(&self, tail: &'a Tail) -> Option<(&'a str, bool)> {
        let (id, name) = tail.message.as_ref()?.headers.get(WRITER)?.as_str().split_once(' ')?;
        Some((name, id == self.id()))
    }

    /// Refuses a destination that another writes to.
    async fn tail(&self) -> Outcome<Tail> {
        let tail = self.subject.tail().await?;
        if let Some((name, false)) = self.writer_of(&tail).filter(|_| !self.cx.config.options.take_over) {
            halt!(
                "`{}` already has a writer, the sink `{name}`\n\
                 help: write somewhere else, or `weir sink remove` that one; if it is gone for good, pass --take-over",
                self.subject.name()
            );
        }
        if tail.message.as_ref().is_some_and(|message| message.headers.get("Weir-Type").is_none()) {
            halt!("`{}` holds messages that no sink wrote\nhelp: choose another subject", self.subject.name());
        }
        Ok(tail)
    }

    fn cursor_at(&self, tail: &Tail) -> Outcome<Option<Cursor>> {
        let (noted, last) = (self.note.cursor.as_deref(), tail.message.as_ref());
        let cursor = match last {
            // Progress that made no message is in the note alone.
            _ if tail.sequence == self.note.sequence && self.writer_of(tail).is_none_or(|(_, is_own)| is_own) => noted,
            Some(last) => last.headers.get(CURSOR).map(|cursor| cursor.as_str()),
            None if tail.sequence > self.note.sequence => noted,
            None if tail.sequence == 0 => None,
            None => halt!(
                "the server has lost messages that it had acknowledged, and keeps none that says where to go on\n\
                 help: `weir sink reset {}` writes all again",
                self.cx.name
            ),
        };
        let cursor = cursor.map(str::parse).transpose().ok();
        Ok(cursor.context("the destination's cursor is damaged\nhelp: `weir sink reset` starts it again")?)
    }

    /// The message for `event` at JetStream's `sequence`. A repeat of it has the same id.
    fn letter(&self, event: &Event, sequence: u64) -> Outcome<Letter> {
        let (kind, own_sequence, mark) = match &event.kind {
            EventKind::Data { message, .. } => ("data", Some(message.sequence), &message.mark),
            EventKind::Invalidate(cut) => ("invalidate", Some(cut.sequence), &cut.kept),
            EventKind::Finalize { position, mark } => ("finalize", position.checked_sub(1), mark),
            EventKind::Heartbeat(_) | EventKind::Schema(_) => ("heartbeat", None, &event.cursor.progress),
        };
        let (cursor, mut body) = (event.cursor.to_string(), Vec::new());
        json::put_event(&mut body, &self.schema, &event.kind, &cursor)?;
        let mut message = PublishMessage::build().payload(body.into()).header("Weir-Type", kind);
        if let Some(own_sequence) = own_sequence {
            message = message.header("Weir-Sequence", own_sequence.to_string());
        }
        // Progress alone is published only to let go of the subject.
        if kind != "heartbeat" {
            message = message.header(WRITER, format!("{} {}", self.id(), self.cx.name));
        }
        if event.cursor != Cursor::default() {
            message = message.header(CURSOR, cursor);
        }
        let content = Digest::of([kind.as_bytes(), &event.cursor.digest.0, &mark.encode_to_vec()]);
        let label = format!("the {kind} event of sequence {} ({mark})", own_sequence.unwrap_or(0));
        Ok(Letter { id: format!("{sequence}-{}", const_hex::encode(&content.0[..12])), message, label })
    }

    async fn publish(&mut self, events: &[&Event], cursor: Option<&Cursor>) -> Outcome {
        for events in events.chunks(IN_FLIGHT) {
            let letters =
                events.iter().zip(self.note.sequence + 1..).map(|(event, sequence)| self.letter(event, sequence));
            self.subject.publish(self.note.sequence, letters.collect::<Outcome<_>>()?).await?;
            self.note.sequence += events.len() as u64;
            self.cx.count("delivered", events.len() as u64);
        }
        self.note.cursor = cursor.map(ToString::to_string);
        self.cx.keep(Area::Meta, KEY, self.note.encode_to_vec())
    }
}

#[async_trait]
impl Sink for Nats {
    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        self.cursor_at(&self.tail().await?)
    }

    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        self.subject.create().await?;
        let tail = self.tail().await?;
        let cursor = self.cursor_at(&tail)?;
        // Consumers may have had messages past the note, which a fork has voided since.
        let is_in_doubt = tail.message.is_none() && tail.sequence > self.note.sequence;
        self.note.sequence = tail.sequence;
        let doubted = (is_in_doubt && !crate::is_final_only(&self.cx.config)).then(|| {
            let cursor = cursor.clone().unwrap_or_default();
            let cut = Cut { sequence: cursor.position, kept: cursor.progress.clone(), below_final: false };
            Event { kind: EventKind::Invalidate(cut), cursor }
        });
        self.publish(&Vec::from_iter(&doubted), cursor.as_ref()).await?;
        Ok(cursor)
    }

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let is_news = |event: &&Event| !matches!(event.kind, EventKind::Schema(_) | EventKind::Heartbeat(_));
        let news: Vec<&Event> = batch.events.iter().filter(is_news).collect();
        self.publish(&news, Some(batch.cursor)).await.map(|()| Written::Committed)
    }

    async fn reset(&mut self) -> Outcome {
        self.note.sequence = self.tail().await?.sequence;
        self.subject.purge().await?;
        // Consumers learn from this that all they have is void.
        let kind = EventKind::Invalidate(Cut { below_final: true, ..Cut::default() });
        let void = (self.note.sequence > 0).then(|| Event { kind, cursor: Cursor::default() });
        self.publish(&Vec::from_iter(&void), None).await
    }

    async fn release(&mut self) -> Outcome {
        let tail = self.subject.tail().await?;
        if self.writer_of(&tail).is_none_or(|(_, is_own)| !is_own) {
            return Ok(());
        }
        let cursor = self.cursor_at(&tail)?.unwrap_or_default();
        let event = Event { kind: EventKind::Heartbeat(cursor.progress.clone()), cursor };
        self.subject.publish(tail.sequence, vec![self.letter(&event, tail.sequence + 1)?]).await
    }
}
