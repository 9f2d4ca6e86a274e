//! Streams over HTTP, as server-sent events. Each event's id is its cursor.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tonic::Status;
use weir_stream::pb::SubscribeRequest;
use weir_stream::pb::subscribe_request::Start;
use weir_stream::{Batch, EventKind, Schema, Subscription};

use super::http::Refusal;
use super::streams::subscribe;
use crate::access::{Caller, Scope};
use crate::graph::Node;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asked {
    from: Option<u64>,
    from_block: Option<u64>,
    last: Option<u64>,
    cursor: Option<String>,
    to_block: Option<u64>,
    final_only: Option<bool>,
    follow: Option<bool>,
    payload: Option<bool>,
    filter: Option<String>,
    #[serde(rename = "access_token")]
    _token: Option<IgnoredAny>,
}

pub async fn read(
    caller: Caller,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    asked: Result<Query<Asked>, QueryRejection>,
) -> Result<Response, Refusal> {
    caller.check(Scope::Read, &name)?;
    let Query(asked) = asked.map_err(|rejection| Refusal(StatusCode::BAD_REQUEST, rejection.body_text()))?;
    let status = node.store.stream(&name).map_err(Status::from)?.status();
    let final_only = asked.final_only.unwrap_or(false);
    let end = if final_only { status.finality.position } else { status.length };
    let mut starts = [
        asked.from.map(Start::Sequence),
        asked.from_block.map(Start::Block),
        asked.last.map(|count| Start::Sequence(end.saturating_sub(count).max(status.first))),
        asked.cursor.map(Start::Cursor),
    ]
    .into_iter()
    .flatten();
    let (start, None) = (starts.next(), starts.next()) else {
        return Err(Refusal(StatusCode::BAD_REQUEST, "give only one of from, from_block, last and cursor".into()));
    };
    // A browser reconnects to the same URL, so the header outranks it.
    let resumed = headers.get("last-event-id").filter(|id| !id.is_empty());
    let start = resumed.map(|id| Start::Cursor(String::from_utf8_lossy(id.as_bytes()).into())).or(start);
    let request = SubscribeRequest {
        stream: name,
        start: start.clone(),
        stop_block: asked.to_block,
        final_only,
        no_follow: asked.follow == Some(false),
        filter: asked.filter.unwrap_or_default(),
        ..SubscribeRequest::default()
    };
    let subscription = Some(subscribe(&node, request)?);
    let keeps_payload = asked.payload != Some(false);
    let mut sender = Sender { node, subscription, schema: Arc::default(), ahead: start, keeps_payload };
    // A cursor is checked by the first read, and its refusal should be the response's status.
    let first = sender.next().await?.unwrap_or_default();
    let rest = futures::stream::unfold(sender, async |mut sender| {
        let piece = sender.next().await.unwrap_or_else(|status| {
            sender.subscription = None;
            let error = json!({"type": "error", "error": status.message()});
            Some(format!("data: {error}\n\n").into())
        });
        Some((Ok::<_, Infallible>(piece?), sender))
    });
    let body = Body::from_stream(futures::StreamExt::chain(futures::stream::iter([Ok(first)]), rest));
    let unbuffered = (HeaderName::from_static("x-accel-buffering"), "no");
    Ok(([(header::CONTENT_TYPE, "text/event-stream"), unbuffered], body).into_response())
}

struct Sender {
    node: Arc<Node>,
    subscription: Option<Subscription>,
    schema: Arc<Schema>,
    /// The start, until it is reached. A cursor from before then would resume too early.
    ahead: Option<Start>,
    keeps_payload: bool,
}

impl Sender {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let Some(subscription) = &mut self.subscription else { return Ok(None) };
        match self.node.stop.run_until_cancelled(subscription.next()).await.transpose()? {
            Some(Some(batch)) => self.encode(batch).map(Some),
            Some(None) => {
                self.subscription = None;
                Ok(Some(Bytes::from_static(b"data: {\"type\":\"end\"}\n\n")))
            }
            None => Ok(None),
        }
    }

    fn encode(&mut self, batch: Batch) -> Result<Bytes, Status> {
        let mut out = Vec::new();
        for mut event in batch.events {
            match &mut event.kind {
                EventKind::Schema(schema) => self.schema = schema.clone(),
                EventKind::Data { message, .. } if !self.keeps_payload && !self.schema.has_records() => {
                    message.payload.clear();
                }
                _ => {}
            }
            self.ahead.take_if(|start| match start {
                Start::Sequence(sequence) => event.cursor.position >= *sequence,
                Start::Block(block) => event.cursor.progress.number() >= Some(*block),
                Start::Cursor(_) => true,
            });
            let cursor = event.cursor.to_string();
            if self.ahead.is_none() {
                out.extend(["id: ", &cursor, "\n"].iter().flat_map(|piece| piece.bytes()));
            }
            out.extend_from_slice(b"data: ");
            let start = out.len();
            weir_stream::json::put_event(&mut out, &self.schema, &event.kind, &cursor)
                .map_err(|error| Status::data_loss(error.to_string()))?;
            // A plugin's JSON may have line breaks between its tokens, and here one would end the field.
            out[start..].iter_mut().for_each(|byte| *byte = if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte });
            out.extend_from_slice(b"\n\n");
        }
        Ok(out.into())
    }
}
