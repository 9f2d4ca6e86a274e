//! The HTTP API: its routes and its refusals.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tonic::Code;

use super::{events, push, watch};
use crate::access::{Caller, Denied, Scope};
use crate::graph::{Node, report};

pub fn router(node: Arc<Node>) -> Router {
    watch::routes()
        .route("/v1/streams", get(list))
        .route("/v1/streams/{name}", post(push::receive).get(events::read))
        .fallback(async || {
            Refusal(StatusCode::NOT_FOUND, "there is nothing here; streams are at /v1/streams/NAME".into())
        })
        .with_state(node)
}

#[derive(Clone)]
pub struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(json!({"error": self.1}))).into_response()
    }
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        Self(StatusCode::FORBIDDEN, denied.0)
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

impl From<tonic::Status> for Refusal {
    fn from(status: tonic::Status) -> Self {
        let code = match status.code() {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::FailedPrecondition | Code::Aborted => StatusCode::CONFLICT,
            Code::OutOfRange => StatusCode::GONE,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(code, status.message().into())
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let unknown = || Err(Refusal(StatusCode::UNAUTHORIZED, "the caller is unknown".into()));
        parts.extensions.remove().unwrap_or_else(unknown)
    }
}

async fn list(caller: Caller, State(node): State<Arc<Node>>) -> Result<Json<Value>, Refusal> {
    caller.check_scope(Scope::Read)?;
    let streams = node.store.streams().into_iter().filter(|stream| caller.check(Scope::Read, stream.name()).is_ok());
    Ok(Json(streams.map(|stream| report::stream(&stream)).collect()))
}
