//! `POST /v1/streams/NAME`: reading a request within its limits, and answering once it is stored.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::http::Refusal;
use crate::access::{Caller, Scope};
use crate::graph::{Entry, Node, SourceRecord};
use crate::push::{Events, MAX_BODY_BYTES, Receipt, is_push};

const MAX_KEY_BYTES: usize = 255;
/// A larger body takes long enough to parse that other connections should not wait for it.
const INLINE_BYTES: usize = 64 << 10;
/// Room for the larger bodies that are being read or stored, in bytes. Others wait, unread.
static ROOM: Semaphore = Semaphore::const_new(4 * MAX_BODY_BYTES);
/// A sender that stalls gives its room up.
const BODY_TIME: Duration = Duration::from_secs(120);

pub async fn receive(
    caller: Caller,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    caller.check(Scope::Push, &name)?;
    let unavailable =
        || Refusal(StatusCode::SERVICE_UNAVAILABLE, format!("source `{name}` is not running; nothing was stored"));
    let Some(inbox) = node.inbox(&name) else {
        return Err(match SourceRecord::find(&node.store, &name) {
            Ok(Some(source)) if is_push(&source.config) => unavailable(),
            _ => Refusal(
                StatusCode::NOT_FOUND,
                format!("there is no push source `{name}`; add it with `weir source add NAME push`"),
            ),
        });
    };
    let key = idempotency_key(request.headers())?;
    let (body, _room) = read_body(request).await?;
    let events = match body.len() {
        0..=INLINE_BYTES => Events::parse(&body),
        _ => weir_stream::blocking(move || Events::parse(&body)).await,
    };
    let Events { records, count } =
        events.map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("{error:#}; nothing was stored")))?;
    let lost = || {
        Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("source `{name}` stopped; send again with the same Idempotency-Key"),
        )
    };
    match inbox.push(records, key).await.ok_or_else(lost)? {
        Receipt::Stored(sequence) => Ok(Json(json!({"sequence": sequence, "events": count, "repeated": false}))),
        Receipt::Repeated(sequence) => Ok(Json(json!({"sequence": sequence, "events": count, "repeated": true}))),
        Receipt::KeyReused(sequence) => {
            let reason = format!(
                "this Idempotency-Key came with other events, at sequence {sequence}; use a new key for new events"
            );
            Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, reason))
        }
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Refusal> {
    match headers.get("idempotency-key").map(|key| key.as_bytes()) {
        Some(key) if key.is_empty() || key.len() > MAX_KEY_BYTES => {
            Err(Refusal(StatusCode::BAD_REQUEST, format!("an Idempotency-Key has 1 to {MAX_KEY_BYTES} bytes")))
        }
        key => Ok(key.map(<[u8]>::to_vec)),
    }
}

async fn read_body(request: Request) -> Result<(Vec<u8>, Option<SemaphorePermit<'static>>), Refusal> {
    let too_large = || {
        Refusal(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a body has at most {} MiB; split it into several requests", MAX_BODY_BYTES >> 20),
        )
    };
    let headers = request.headers();
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "compressed bodies are not taken; send plain JSON".into(),
        ));
    }
    let length = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let most = Some(length.unwrap_or(MAX_BODY_BYTES)).filter(|most| *most <= MAX_BODY_BYTES).ok_or_else(too_large)?;
    let late = |_| Refusal(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {BODY_TIME:?}"));
    let (mut chunks, mut deadline) = (request.into_body().into_data_stream(), Instant::now() + BODY_TIME);
    let (mut body, mut room) = (Vec::new(), None);
    while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(late)? {
        let chunk =
            chunk.map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
        if body.len() + chunk.len() > most {
            return Err(too_large());
        } else if body.len() + chunk.len() > INLINE_BYTES && room.is_none() {
            room = ROOM.acquire_many(most as u32).await.ok();
            deadline = Instant::now() + BODY_TIME;
            body.reserve_exact(most - body.len());
        }
        body.extend_from_slice(&chunk);
    }
    Ok((body, room))
}
