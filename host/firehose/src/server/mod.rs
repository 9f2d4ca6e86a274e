//! The `sf.firehose.v2` services, over any stream of whole blocks.

mod blocks;
mod session;
mod transform;

use std::pin::Pin;

use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinError;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codec::CompressionEncoding::{Gzip, Zstd};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use weir_chain::evm;
use weir_stream::{Store, Stream, blocking};

use crate::block::has_whole_blocks;
use crate::pb::firehose::endpoint_info_server::{EndpointInfo, EndpointInfoServer};
use crate::pb::firehose::fetch_server::{Fetch, FetchServer};
use crate::pb::firehose::info_response::BlockIdEncoding;
use crate::pb::firehose::single_block_request::Reference;
use crate::pb::firehose::stream_server::{self, StreamServer};
use crate::pb::firehose::{self as pb, InfoRequest, InfoResponse, SingleBlockRequest, SingleBlockResponse};
use blocks::Blocks;
use session::{Progress, Session};
use transform::Transform;

/// The request header that names a stream, for a node that has several.
pub const STREAM_HEADER: &str = "weir-stream";

/// For a health service.
pub const SERVICE_NAMES: [&str; 3] = ["sf.firehose.v2.Stream", "sf.firehose.v2.Fetch", "sf.firehose.v2.EndpointInfo"];

/// Room for a filter of 300,000 addresses. Decoding a request can take thirty times its size.
const MAX_REQUEST_BYTES: usize = 8 << 20;

/// Adds the services. A request with no [`STREAM_HEADER`] gets `default_stream`, or else the only stream of blocks.
pub fn add_services(routes: Routes, store: Store, default_stream: Option<String>) -> Routes {
    let server = Server { store, default_stream };
    macro_rules! service {
        ($service:ident) => {
            $service::new(server.clone())
                .accept_compressed(Gzip)
                .accept_compressed(Zstd)
                .send_compressed(Gzip)
                .send_compressed(Zstd)
                .max_decoding_message_size(MAX_REQUEST_BYTES)
        };
    }
    routes
        .add_service(service!(StreamServer))
        .add_service(service!(FetchServer))
        .add_service(service!(EndpointInfoServer))
}

#[derive(Clone)]
struct Server {
    store: Store,
    default_stream: Option<String>,
}

fn status(error: anyhow::Error) -> Status {
    let error = match error.downcast::<Status>() {
        Ok(status) => return status,
        Err(error) if error.is::<JoinError>() => return Status::unavailable("the node is stopping"),
        Err(error) => error,
    };
    error.downcast::<weir_stream::Error>().map_or_else(|other| Status::internal(format!("{other:#}")), Status::from)
}

fn invalid(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("{error:#}"))
}

impl Server {
    fn stream<T>(&self, request: &Request<T>) -> Result<Stream, Status> {
        let named = request.metadata().get(STREAM_HEADER).map(|name| name.to_str().map_err(invalid)).transpose()?;
        let is_served = |stream: &Stream| has_whole_blocks(&stream.status().schema);
        if let Some(name) = named.or(self.default_stream.as_deref()) {
            return Some(self.store.stream(name)?).filter(is_served).ok_or_else(|| {
                let help = "help: read it through weir.v1, or add a source with --detail full";
                Status::failed_precondition(format!("stream `{name}` does not hold whole blocks\n{help}"))
            });
        }
        let streams: Vec<Stream> = self.store.streams().into_iter().filter(is_served).collect();
        match &streams[..] {
            [only] => Ok(only.clone()),
            [] => {
                Err(Status::unavailable("this node has no stream of whole blocks\nhelp: `weir source add` makes one"))
            }
            several => Err(invalid(format!(
                "this node has several streams of blocks: {}\nhelp: name one in the `{STREAM_HEADER}` header",
                several.iter().map(Stream::name).collect::<Vec<_>>().join(", ")
            ))),
        }
    }
}

#[tonic::async_trait]
impl stream_server::Stream for Server {
    type BlocksStream = Pin<Box<dyn futures::Stream<Item = Result<pb::Response, Status>> + Send>>;

    async fn blocks(&self, request: Request<pb::Request>) -> Result<Response<Self::BlocksStream>, Status> {
        let stream = self.stream(&request)?;
        let mut changes = stream.watch();
        let mut session = blocking(move || Session::new(stream, request.into_inner())).await.map_err(status)?;
        // One batch is read while the one before it is sent. A client that stops reading holds no more.
        let (batches, receiver) = mpsc::channel::<Vec<_>>(1);
        tokio::spawn(async move {
            while let Ok(room) = batches.reserve().await {
                changes.mark_unchanged();
                let (responses, progress);
                (responses, progress, session) = match blocking(move || Ok((session.poll(), session))).await {
                    Ok(((responses, progress), session)) => (responses, progress, session),
                    Err(error) => return room.send(vec![Err(status(error))]),
                };
                let failure = progress.as_ref().err().cloned();
                room.send(responses.into_iter().map(Ok).chain(failure.map(Err)).collect());
                match progress {
                    Ok(Progress::More) => {}
                    Ok(Progress::Waiting) => tokio::select! {
                        _ = changes.changed() => {}
                        () = batches.closed() => {}
                    },
                    Ok(Progress::Done) | Err(_) => return,
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver).flat_map(futures::stream::iter).boxed()))
    }
}

#[tonic::async_trait]
impl Fetch for Server {
    async fn block(&self, request: Request<SingleBlockRequest>) -> Result<Response<SingleBlockResponse>, Status> {
        let blocks = Blocks::new(self.stream(&request)?);
        let SingleBlockRequest { reference, transforms } = request.into_inner();
        let (number, id) = match reference.ok_or_else(|| invalid("the request names no block"))? {
            Reference::BlockNumber(by) => (by.num, None),
            Reference::BlockHashAndNumber(by) => (by.num, Some(by.hash)),
            Reference::Cursor(by) => {
                let block = by.cursor.parse::<crate::cursor::Cursor>().map_err(invalid)?.block;
                (block.number, Some(block.id))
            }
        };
        let fetch = move || {
            let transform = Transform::new(&transforms, &blocks.stream.status().schema)?;
            let found = blocks.find(number, id.as_deref())?;
            let found = found.ok_or_else(|| Status::not_found(format!("this node has no such block {number}")))?;
            let mut block = blocks.open(transform.apply(found)?)?;
            block.place.lib_num = blocks.final_number().min(number);
            Ok(SingleBlockResponse { block: Some(block.payload), metadata: Some(block.place) })
        };
        blocking(fetch).await.map(Response::new).map_err(status)
    }
}

#[tonic::async_trait]
impl EndpointInfo for Server {
    async fn info(&self, request: Request<InfoRequest>) -> Result<Response<InfoResponse>, Status> {
        let blocks = Blocks::new(self.stream(&request)?);
        let info = move || {
            let status = blocks.stream.status();
            let first = blocks.id_at(status.first)?;
            let first = first.ok_or_else(|| Status::unavailable("the stream has no block yet"))?;
            let has_traces =
                status.schema.coverage.as_ref().is_some_and(|it| it.detail == evm::Detail::Traces.as_str());
            let feature = if has_traces { "extended" } else { "base" };
            Ok(InfoResponse {
                chain_name: blocks.stream.name().into(),
                chain_name_aliases: Vec::new(),
                first_streamable_block_num: first.number,
                block_id_encoding: encoding_of(&first.id).into(),
                first_streamable_block_id: first.id,
                block_features: (blocks.payload_type == evm::PAYLOAD_TYPE)
                    .then(|| feature.into())
                    .into_iter()
                    .collect(),
            })
        };
        blocking(info).await.map(Response::new).map_err(status)
    }
}

/// A node does not say how it writes ids, so the narrowest alphabet that fits one has to tell.
fn encoding_of(id: &str) -> BlockIdEncoding {
    match id {
        _ if id.starts_with("0x") && const_hex::check(id).is_ok() => BlockIdEncoding::BlockIdEncoding0xHex,
        _ if const_hex::check_raw(id) => BlockIdEncoding::Hex,
        _ if id.contains(['-', '_']) => BlockIdEncoding::Base64url,
        _ if id.contains(['+', '/', '=', '0', 'O', 'I', 'l']) => BlockIdEncoding::Base64,
        _ => BlockIdEncoding::Base58,
    }
}
