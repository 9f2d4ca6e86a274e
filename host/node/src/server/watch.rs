//! What operators and their tools watch: health, metrics, and the dashboard with its data.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::http::Refusal;
use crate::access::Caller;
use crate::command::Command;
use crate::graph::Node;

const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/style.css", "text/css", include_str!("dashboard/style.css")),
    ("/main.js", "text/javascript", include_str!("dashboard/main.js")),
    ("/page.js", "text/javascript", include_str!("dashboard/page.js")),
    ("/figures.js", "text/javascript", include_str!("dashboard/figures.js")),
    ("/tail.js", "text/javascript", include_str!("dashboard/tail.js")),
];

/// Nothing from elsewhere, no framing, and no way to turn a string into markup.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn routes() -> Router<Arc<Node>> {
    let files = FILES.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)];
        router.route(path, get((headers, content)))
    });
    files
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/v1/status", get(status))
        .route("/v1/plugins/{name}", get(plugin))
}

/// Fails only where a restart is the remedy.
async fn health(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    match node.store.failure() {
        None => (StatusCode::OK, "ok\n"),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "the store has failed, and needs a restart\n"),
    }
}

/// Anyone gets the verdict. The reasons name parts, so they are for those who may read.
async fn readiness(caller: Result<Caller, Refusal>, State(node): State<Arc<Node>>) -> (StatusCode, String) {
    let problems = node.problems();
    if problems.is_empty() {
        return (StatusCode::OK, "ready\n".into());
    }
    let may_see = caller.is_ok_and(|caller| caller.check_overview().is_ok());
    let reasons = problems.iter().filter(|_| may_see).map(|problem| format!("{problem}\n"));
    (StatusCode::SERVICE_UNAVAILABLE, format!("not ready\n{}", reasons.collect::<String>()))
}

async fn metrics(caller: Caller, State(node): State<Arc<Node>>) -> Result<Response, Refusal> {
    caller.check_overview()?;
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], crate::monitor::metrics(&node)?).into_response())
}

async fn status(caller: Caller, State(node): State<Arc<Node>>) -> Result<Json<Value>, Refusal> {
    caller.check_overview()?;
    Ok(Json(node.overview()?))
}

async fn plugin(
    caller: Caller,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, Refusal> {
    caller.check_overview()?;
    let handle = node.plugin(&name).map_err(|error| Refusal(StatusCode::NOT_FOUND, error.to_string()))?;
    // A plugin that could not start has no versions to show, but its error is in the status.
    let details = node.execute(Command::PluginInspect { name }, Bytes::new()).await.unwrap_or_default();
    // Parameters may hold keys, and stay with admins.
    let versions = details["versions"].as_array().into_iter().flatten().map(|version| {
        let fields = ["version", "state", "label", "module", "loaded_at", "rejected"];
        Value::Object(fields.into_iter().map(|field| (field.into(), version[field].clone())).collect())
    });
    Ok(Json(json!({"versions": versions.collect::<Value>(), "logs": handle.logs().since(0)})))
}
