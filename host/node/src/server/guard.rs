//! Finding out who makes a request, and turning away strangers and pages from other sites.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body::{Frame, SizeHint};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::Status;
use weir_firehose::server::STREAM_HEADER;
use weir_stream::secret;

use super::http::Refusal;
use super::listener::Admission;
use crate::access::{Caller, Scope};
use crate::graph::Node;
use crate::monitor::Traffic;

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// One listener's rules.
pub struct Guard {
    pub node: Arc<Node>,
    pub traffic: Traffic,
    pub is_loopback: bool,
    pub trusts_loopback: bool,
    pub origins: Vec<String>,
    pub firehose_stream: Option<String>,
}

fn text(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

fn host(request: &Request) -> &str {
    text(request, header::HOST).or(request.uri().authority().map(Authority::as_str)).unwrap_or_default()
}

fn token(request: &Request) -> Option<String> {
    let bearer = text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    // A browser's `EventSource` cannot set a header.
    let in_query = || {
        let query = request.uri().query().filter(|_| request.method() == Method::GET)?;
        url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "access_token").map(|pair| pair.1.into())
    };
    bearer.or(text(request, API_KEY)).filter(|token| !token.trim().is_empty()).map(String::from).or_else(in_query)
}

fn foreign() -> Refusal {
    let help = "use the node's own address as the host, or start the node with --allow-origin";
    Refusal(StatusCode::FORBIDDEN, format!("requests from other sites are refused; {help}"))
}

impl Guard {
    /// The token's bearer, or else anyone on loopback while the node lets those in.
    fn identify(&self, request: &Request, is_by_local_name: bool) -> Result<Caller, Refusal> {
        let tokens = &self.node.tokens;
        let is_open = self.is_loopback && (self.trusts_loopback || !tokens.is_closed());
        let token = token(request);
        let caller = match token.as_deref().and_then(|token| tokens.find(token)) {
            Some(caller) => caller,
            None if is_open && is_by_local_name => Caller::with_scopes(&[Scope::Read, Scope::Push]),
            None if is_open => return Err(foreign()),
            None if token.is_some() => {
                return Err(Refusal(StatusCode::UNAUTHORIZED, "the token is unknown, or was revoked".into()));
            }
            None => {
                let help = "help: send it as `Authorization: Bearer TOKEN`; `weir` takes it from WEIR_TOKEN";
                return Err(Refusal(StatusCode::UNAUTHORIZED, format!("this node needs a token\n{help}")));
            }
        };
        request.extensions().get().into_iter().for_each(Admission::grant);
        Ok(caller)
    }

    /// A page on another site can make a browser call this node, directly or by pointing its own name here.
    fn identify_web(&self, request: &Request, is_allowed_origin: bool) -> Result<Caller, Refusal> {
        let host = host(request);
        let is_own_page = match text(request, header::ORIGIN) {
            Some(origin) => origin.split_once("://").is_some_and(|(_, authority)| authority == host),
            None => matches!(text(request, FETCH_SITE), None | Some("same-origin" | "none")),
        };
        if !is_own_page && !is_allowed_origin {
            return Err(foreign());
        }
        let is_by_local_name = host.parse::<Authority>().is_ok_and(|authority| secret::is_loopback(authority.host()));
        self.identify(request, is_by_local_name)
    }

    /// Firehose's services know nothing of tokens, so the stream is settled here.
    fn check_firehose(&self, caller: &Caller, request: &mut Request) -> Result<(), Status> {
        let named = text(request, HeaderName::from_static(STREAM_HEADER));
        let stream = match (named, &caller.rights.streams[..]) {
            (_, []) => return Ok(()),
            (Some(stream), _) => stream,
            (None, [only]) => only,
            (None, _) => self.firehose_stream.as_deref().ok_or_else(|| {
                Status::invalid_argument(format!("name one of this token's streams in the `{STREAM_HEADER}` header"))
            })?,
        };
        caller.check(Scope::Read, stream)?;
        let stream = HeaderValue::from_str(stream).map_err(|error| Status::invalid_argument(error.to_string()))?;
        request.headers_mut().insert(STREAM_HEADER, stream);
        Ok(())
    }

    fn check_grpc(&self, request: &mut Request) -> Result<Caller, Status> {
        if request.headers().contains_key(header::ORIGIN) || request.headers().contains_key(FETCH_SITE) {
            return Err(Status::permission_denied("web pages use the node's HTTP address"));
        }
        let identified = self.identify(request, true).map_err(|refusal| Status::unauthenticated(refusal.1));
        match request.uri().path().split('/').nth(1).unwrap_or_default() {
            "grpc.health.v1.Health" => identified.or_else(|_| Ok(Caller::with_scopes(&[]))),
            "weir.v1.Admin" => identified.and_then(|caller| Ok(caller.check_scope(Scope::Admin).map(|()| caller)?)),
            service => {
                let caller = identified?;
                caller.check_scope(Scope::Read)?;
                if service.starts_with("sf.") {
                    self.check_firehose(&caller, request)?;
                }
                Ok(caller)
            }
        }
    }
}

pub async fn grpc(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    guard.traffic.requests.inc();
    match guard.check_grpc(&mut request) {
        Ok(caller) => {
            request.extensions_mut().insert(caller.clone());
            // A command's answer is no stream, and may be the very one that revokes the token.
            let is_command = request.uri().path().starts_with("/weir.v1.Admin/");
            next.run(request).await.map(|body| if is_command { body } else { until_revoked(body, caller) })
        }
        Err(status) => {
            guard.traffic.denied.inc();
            status.into_http()
        }
    }
}

/// Leaves a [`Caller`] or a [`Refusal`] with the request. A handler that takes no caller is open to all.
pub async fn http(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    guard.traffic.requests.inc();
    let is_allowed = |origin: &HeaderValue| guard.origins.iter().any(|allowed| allowed == origin);
    let origin = request.headers().get(header::ORIGIN).filter(|origin| is_allowed(origin)).cloned();
    let identified = guard.identify_web(&request, origin.is_some());
    request.extensions_mut().insert(identified.clone());
    let mut response = match identified {
        _ if origin.is_some() && request.method() == Method::OPTIONS => {
            let headers = "authorization, content-type, idempotency-key, last-event-id, x-api-key";
            (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_HEADERS, headers)]).into_response()
        }
        Ok(caller) => next.run(request).await.map(|body| until_revoked(body, caller)),
        Err(_) => next.run(request).await,
    };
    if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        guard.traffic.denied.inc();
    }
    let headers = response.headers_mut();
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn until_revoked(body: Body, caller: Caller) -> Body {
    Body::new(Revocable { body, revoked: Box::pin(caller.revoked.cancelled_owned()) })
}

struct Revocable {
    body: Body,
    revoked: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl HttpBody for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match self.revoked.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Some(Err(axum::Error::new("the token was revoked")))),
            Poll::Pending => Pin::new(&mut self.body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
