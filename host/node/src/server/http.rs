//! The HTTP API, which takes pushed events.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::graph::{Entry, Node, SourceRecord};
use crate::push::{Events, MAX_BODY_BYTES, Receipt, is_push};

const MAX_KEY_BYTES: usize = 255;
/// A larger body takes long enough to parse that other connections should not wait for it.
const INLINE_BYTES: usize = 64 << 10;

pub fn router(node: Arc<Node>) -> Router {
    Router::new()
        .route("/v1/streams/{name}", post(push))
        .fallback(async || {
            Refusal(StatusCode::NOT_FOUND, "there is nothing here; events go to POST /v1/streams/NAME".into())
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(axum::middleware::from_fn(refuse_foreign_pages))
        .with_state(node)
}

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}

/// A page on another site can make a browser call loopback, directly or by pointing its own name there.
async fn refuse_foreign_pages(request: Request, next: Next) -> Result<Response, Refusal> {
    let headers = request.headers();
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST).or(request.uri().authority().map(Authority::as_str)).unwrap_or_default();
    let is_loopback = host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    });
    let is_own_page = text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
    if !(is_loopback && is_own_page) {
        return Err(Refusal(
            StatusCode::FORBIDDEN,
            "requests from other sites are refused; use the node's own address as the host".into(),
        ));
    }
    Ok(next.run(request).await)
}

async fn push(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<Value>, Refusal> {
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
    let body = read_body(request).await?;
    let events = match body.len() {
        0..=INLINE_BYTES => Events::parse(&body),
        _ => crate::graph::blocking(move || Events::parse(&body)).await,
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

async fn read_body(request: Request) -> Result<Bytes, Refusal> {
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
    if headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()) > Some(MAX_BODY_BYTES)
    {
        return Err(too_large());
    }
    Bytes::from_request(request, &()).await.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => too_large(),
        status => Refusal(status, rejection.body_text()),
    })
}
