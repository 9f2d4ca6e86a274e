//! `webhook:` posts each record as it is. `function:` posts batches of events, invalidations included.
//!
//! Both send one request at a time, in order, until it is answered with 2xx.

mod endpoint;
mod outbox;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use weir_stream::{Cursor, Cut, Event, EventKind, Message, Phase, Record, RowError, Schema, json, records};

use self::endpoint::Endpoint;
use self::outbox::{Outbox, Parcel};
use crate::Context;
use crate::fault::{Fault, Outcome, Remedy};
use crate::sink::{Batch, Pace, Sink, Written};

pub use self::endpoint::read_url;

const JSON: &str = "application/json";

pub struct Http {
    cx: Context,
    schema: Arc<Schema>,
    is_function: bool,
    endpoint: Endpoint,
    outbox: Outbox,
    has_delivered: bool,
}

impl Http {
    pub fn new(cx: &Context, url: &str, schema: &Arc<Schema>, is_function: bool) -> Outcome<Self> {
        let (endpoint, outbox) = (Endpoint::new(url, &cx.config.options)?, Outbox::load(cx)?);
        Ok(Self { cx: cx.clone(), schema: schema.clone(), is_function, endpoint, outbox, has_delivered: false })
    }

    fn parcel(&self, id: String, content_type: &str, body: Bytes) -> Parcel {
        let headers = [("content-type", content_type), ("weir-stream", self.cx.stream.name())];
        Parcel { id, headers: BTreeMap::from(headers.map(|(name, value)| (name.into(), value.into()))), body }
    }

    /// The outbox must already hold the place after this request.
    async fn send(&mut self, parcel: Parcel) -> Outcome {
        self.outbox.parcel = Some(parcel);
        self.outbox.save(&self.cx)?;
        self.send_stored().await
    }

    async fn send_stored(&mut self) -> Outcome {
        let Some(parcel) = self.outbox.parcel.take() else { return Ok(()) };
        self.endpoint.post(&parcel).await.map_err(|fault| match fault.remedy {
            Remedy::Retry(wait) if self.has_delivered => Fault { remedy: Remedy::RetryAfresh(wait), ..fault },
            _ => fault,
        })?;
        self.has_delivered = true;
        self.cx.count("delivered", 1);
        self.cx.activity.enter(Phase::Running);
        Ok(())
    }

    /// Cursors are part of the body, so a branch that is dropped and comes back has a new id.
    fn envelope(&self, events: &[Event]) -> Result<Parcel, RowError> {
        let mut body =
            format!("{{\"stream\":{},\"events\":[", serde_json::Value::from(self.cx.stream.name())).into_bytes();
        let told = events.iter().filter(|event| !matches!(event.kind, EventKind::Schema(_) | EventKind::Heartbeat(_)));
        for (index, event) in told.enumerate() {
            if index > 0 {
                body.push(b',');
            }
            json::put_event(&mut body, &self.schema, &event.kind, &event.cursor.to_string())?;
        }
        body.extend_from_slice(b"]}");
        Ok(self.parcel(self.outbox.id(&self.cx, [&body, &[]]), JSON, body.into()))
    }

    /// The request for a message's record at `index`, or with no record for its block.
    fn webhook(&self, message: &Message, index: u64, record: Option<Record<'_>>) -> Result<Parcel, RowError> {
        let id = self.outbox.id(&self.cx, [&message.digest.0, &index.to_be_bytes()]);
        let mut parcel = match record {
            None => self.parcel(id, "application/x-protobuf", message.payload.clone()),
            Some(record) => {
                let (table, mut values, mut body) = (self.schema.table(&record)?, Vec::new(), Vec::new());
                table.decode(&record, &mut values)?;
                json::put_row(&mut body, table, record.op, &values);
                let mut parcel = self.parcel(id, JSON, body.into());
                let name = url::form_urlencoded::byte_serialize(table.name.as_bytes()).collect();
                let op = json::op_name(record.op).into();
                parcel.headers.extend([("weir-table".into(), name), ("weir-op".into(), op)]);
                parcel
            }
        };
        parcel.headers.insert("weir-sequence".into(), message.sequence.to_string());
        parcel.headers.extend(message.mark.number().map(|number| ("weir-block".into(), number.to_string())));
        Ok(parcel)
    }

    async fn post_records(&mut self, message: &Message) -> Outcome {
        if self.outbox.started != message.digest.0 {
            (self.outbox.started, self.outbox.records_sent) = (message.digest.0.into(), 0);
        }
        let parts: Vec<_> = match self.schema.has_records() {
            true => records(&message.payload).map(|record| Ok(Some(record?))).collect::<Result<_, RowError>>()?,
            false => vec![None],
        };
        // Each request is made when it is due, since it takes far more memory than its record.
        for record in parts.into_iter().skip(self.outbox.records_sent as usize) {
            let parcel = self.webhook(message, self.outbox.records_sent, record)?;
            self.outbox.records_sent += 1;
            self.send(parcel).await?;
            if self.cx.cancel.is_cancelled() {
                break;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for Http {
    fn pace(&self) -> Pace {
        // As JSON this stays far below the few megabytes that serverless platforms take.
        Pace { batch_bytes: 128 << 10, ..Pace::default() }
    }

    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        self.endpoint.reach().await?;
        self.outbox.position()
    }

    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        if self.outbox.parcel.is_some() {
            self.send_stored().await?;
            self.outbox.save(&self.cx)?;
        }
        self.outbox.position()
    }

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let is_news = |event: &Event| matches!(event.kind, EventKind::Data { .. } | EventKind::Invalidate(_));
        if self.is_function && batch.events.iter().any(is_news) {
            self.outbox.cursor = Some(batch.cursor.to_string());
            self.send(self.envelope(batch.events)?).await?;
        }
        for event in if self.is_function { &[] } else { batch.events } {
            if let EventKind::Data { message, .. } = &event.kind {
                self.post_records(message).await?;
                // A batch may be many slow requests. Stopping between two repeats none.
                if self.cx.cancel.is_cancelled() {
                    return self.outbox.save(&self.cx).map(|()| Written::Interrupted);
                }
                self.outbox.started.clear();
            }
            self.outbox.cursor = Some(event.cursor.to_string());
        }
        self.outbox.cursor = Some(batch.cursor.to_string());
        self.outbox.save(&self.cx).map(|()| Written::Committed)
    }

    async fn reset(&mut self) -> Outcome {
        // A function learns from this that all it has is void. After two resets in a row it is still to be sent.
        let has_sent = self.outbox.cursor.is_some() || self.outbox.parcel.is_some();
        self.outbox = Outbox { resets: self.outbox.resets + 1, ..Outbox::default() };
        if self.is_function && has_sent {
            let kind = EventKind::Invalidate(Cut { below_final: true, ..Cut::default() });
            let start = self.cx.stream.subscribe(Default::default()).map(|reader| reader.cursor().clone());
            self.outbox.parcel = Some(self.envelope(&[Event { kind, cursor: start? }])?);
        }
        self.outbox.save(&self.cx)
    }
}
