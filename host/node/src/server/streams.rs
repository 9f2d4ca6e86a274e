//! The `weir.v1.Streams` service.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::stream::{BoxStream, StreamExt};
use prost::Message as _;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use weir_runtime::StateQuery;
use weir_stream::pb::streams_server::Streams;
use weir_stream::pb::{self, event::Kind, subscribe_request};
use weir_stream::{Batch, EventKind, Filter, Options, Root, Schema, Start, Subscription};

use crate::access::{Caller, Scope};
use crate::graph::Node;

/// Well under the 4 MiB that gRPC clients take by default. Only a single larger message passes it.
const RESPONSE_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 512 << 10;

pub struct Service(pub Arc<Node>);

fn check_read<T>(request: &Request<T>, stream: &str) -> Result<(), Status> {
    // A refusal quotes the name in a trailer, and clients drop the call if those pass a few KiB.
    if stream.len() > 255 {
        return Err(Status::invalid_argument("no stream has so long a name"));
    }
    let caller =
        request.extensions().get::<Caller>().ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
    Ok(caller.check(Scope::Read, stream)?)
}

#[tonic::async_trait]
impl Streams for Service {
    type SubscribeStream = BoxStream<'static, Result<pb::SubscribeResponse, Status>>;

    async fn subscribe(
        &self,
        request: Request<pb::SubscribeRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        check_read(&request, &request.get_ref().stream)?;
        let request = request.into_inner();
        let sender = Sender {
            is_filtered: !request.filter.is_empty(),
            as_json: request.json,
            subscription: subscribe(&self.0, request)?,
            stop: self.0.stop.clone(),
            schema: Arc::default(),
            roots: Vec::new(),
            ready: VecDeque::new(),
        };
        let responses = futures::stream::try_unfold(sender, async |mut sender| {
            Ok(sender.next().await?.map(|response| (response, sender)))
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn list(&self, request: Request<pb::ListRequest>) -> Result<Response<pb::ListResponse>, Status> {
        let streams = self.0.store.streams().into_iter().filter(|stream| check_read(&request, stream.name()).is_ok());
        let streams = streams.map(|stream| stream.status().info(stream.name())).collect();
        Ok(Response::new(pb::ListResponse { streams }))
    }

    async fn info(&self, request: Request<pb::InfoRequest>) -> Result<Response<pb::StreamInfo>, Status> {
        check_read(&request, &request.get_ref().stream)?;
        let stream = self.0.store.stream(&request.get_ref().stream)?;
        Ok(Response::new(stream.status().info(stream.name())))
    }

    async fn read_state(
        &self,
        request: Request<pb::ReadStateRequest>,
    ) -> Result<Response<pb::ReadStateResponse>, Status> {
        check_read(&request, &request.get_ref().plugin)?;
        let pb::ReadStateRequest { plugin, key, prefix, after, limit, sequence } = request.into_inner();
        let handle = self.0.plugin(&plugin).map_err(|error| Status::not_found(error.to_string()))?;
        let query = match key.is_empty() {
            true => StateQuery {
                prefix: prefix.into(),
                after: Some(after.into()),
                limit: if limit == 0 { 1000 } else { limit as usize },
                sequence,
            },
            // A key sorts first among those that start with it.
            false => StateQuery { prefix: key.to_vec(), after: None, limit: 1, sequence },
        };
        let page = handle.with(move |plugin| plugin.live().read_state(&query)).await;
        let page = page.map_err(|error| Status::out_of_range(format!("{error:#}")))?;
        let entries = page.entries.into_iter().filter(|entry| key.is_empty() || entry.0 == key);
        Ok(Response::new(pb::ReadStateResponse {
            entries: entries.map(|(key, value)| pb::StateEntry { key: key.into(), value: value.into() }).collect(),
            more: page.more && key.is_empty(),
            sequence: page.sequence,
            epoch: page.epoch,
        }))
    }
}

/// Opens the subscription that a client asks for.
pub fn subscribe(node: &Node, request: pb::SubscribeRequest) -> Result<Subscription, Status> {
    let stream = node.store.stream(&request.stream)?;
    let (start, from_block) = match request.start {
        None => (Start::Sequence(0), None),
        Some(subscribe_request::Start::Sequence(sequence)) => (Start::Sequence(sequence), None),
        Some(subscribe_request::Start::Block(block)) => (Start::Sequence(0), Some(block)),
        Some(subscribe_request::Start::Cursor(cursor)) => (Start::Cursor(cursor.parse()?), None),
    };
    let is_backwards =
        |first: Option<u64>, last: Option<u64>| first.zip(last).is_some_and(|(first, last)| first > last);
    let first_sequence = if let Start::Sequence(sequence) = start { Some(sequence) } else { None };
    if is_backwards(from_block, request.stop_block) || is_backwards(first_sequence, request.stop_sequence) {
        return Err(Status::invalid_argument("the stop lies before the start"));
    }
    let filter = filter(node, &stream.status().schema, &request.filter);
    Ok(stream.subscribe(Options {
        start,
        from_block,
        stop_block: request.stop_block,
        stop_sequence: request.stop_sequence,
        follow: !request.no_follow,
        final_only: request.final_only,
        filter: filter
            .map_err(|error| Status::invalid_argument(format!("cannot filter `{}`: {error:#}", request.stream)))?,
        batch_bytes: BATCH_BYTES,
        ..Options::default()
    })?)
}

fn filter(node: &Node, schema: &Schema, asked: &str) -> anyhow::Result<Option<Arc<dyn Filter>>> {
    // A stream of logs stores no payloads. Its own filter makes them.
    let own = schema.coverage.as_ref().map_or("", |coverage| &coverage.filter);
    let Some(json) = [asked, own].into_iter().find(|json| !json.is_empty()) else { return Ok(None) };
    match node.environment.chains.iter().find(|chain| chain.payload_type() == schema.payload_type) {
        Some(chain) => chain.client_filter(json, schema).map(Some),
        None => anyhow::bail!("weir has no filters for `{}`", schema.payload_type),
    }
}

/// Turns a subscription into responses, as fast as the client takes them.
struct Sender {
    subscription: Subscription,
    stop: CancellationToken,
    is_filtered: bool,
    as_json: bool,
    schema: Arc<Schema>,
    roots: Vec<Root>,
    ready: VecDeque<pb::SubscribeResponse>,
}

impl Sender {
    async fn next(&mut self) -> Result<Option<pb::SubscribeResponse>, Status> {
        while self.ready.is_empty() {
            let batch = self.stop.run_until_cancelled(self.subscription.next()).await;
            let Some(batch) = batch.ok_or_else(|| Status::unavailable("the node is shutting down"))?? else {
                return Ok(None);
            };
            self.encode(batch)?;
        }
        Ok(self.ready.pop_front())
    }

    fn encode(&mut self, batch: Batch) -> Result<(), Status> {
        let roots = batch.status.roots();
        if batch.events.is_empty() && roots == self.roots {
            return Ok(());
        }
        self.roots = roots;
        let (mut events, mut size) = (Vec::with_capacity(batch.events.len()), 0);
        for event in batch.events {
            let matches = match &event.kind {
                EventKind::Data { message, .. } if self.is_filtered => message.view.clone(),
                EventKind::Schema(schema) => {
                    self.schema = schema.clone();
                    Default::default()
                }
                _ => Default::default(),
            };
            let mut event = pb::Event::from(event);
            if let Some(Kind::Data(data)) = &mut event.kind {
                data.matches = matches;
                data.previous = data.previous.filter(|_| self.is_filtered);
                if self.as_json && self.schema.has_records() {
                    let mut json = Vec::new();
                    let written =
                        weir_stream::json::put_records(&mut json, &self.schema, &std::mem::take(&mut data.payload));
                    written.map_err(|error| Status::data_loss(error.to_string()))?;
                    data.json = String::from_utf8(json).map_err(|error| Status::data_loss(error.to_string()))?;
                }
            }
            size += event.encoded_len();
            if size > RESPONSE_BYTES && !events.is_empty() {
                self.ready.push_back(pb::SubscribeResponse {
                    events: std::mem::take(&mut events),
                    roots: self.roots.clone(),
                });
                size = event.encoded_len();
            }
            events.push(event);
        }
        self.ready.push_back(pb::SubscribeResponse { events, roots: self.roots.clone() });
        Ok(())
    }
}
