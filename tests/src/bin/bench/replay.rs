//! Replaying a stored stream over `weir.v1`, beside a bare tonic service that sends the same responses from memory.
//!
//! One client reads both, over loopback and uncompressed, and counts the messages. The streams are the demo chain's
//! transfers: about 150 a message, and one or two. The node is started afresh, so it reads them from its files.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use prost::Message as _;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use weir_client::EventKind;
use weir_stream::pb::streams_client::StreamsClient;
use weir_stream::pb::streams_server::{Streams, StreamsServer};
use weir_stream::pb::{self, SubscribeRequest, SubscribeResponse};
use weir_tests::firehose::serve;
use weir_tests::{Node, RUNTIME, client, plugin};

use crate::Flags;
use crate::goals::{Goal::AtLeast, Goals};
use crate::measure::{median, reach, rest, seconds};

struct Bare(Arc<[SubscribeResponse]>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Streams for Bare {
    type SubscribeStream = BoxStream<'static, Result<SubscribeResponse, Status>>;

    async fn subscribe(&self, _: Request<SubscribeRequest>) -> Reply<Self::SubscribeStream> {
        let responses = self.0.clone();
        Ok(Response::new(stream::iter(0..responses.len()).map(move |index| Ok(responses[index].clone())).boxed()))
    }

    async fn list(&self, _: Request<pb::ListRequest>) -> Reply<pb::ListResponse> {
        Err(Status::unimplemented("only Subscribe"))
    }

    async fn info(&self, _: Request<pb::InfoRequest>) -> Reply<pb::StreamInfo> {
        Err(Status::unimplemented("only Subscribe"))
    }

    async fn read_state(&self, _: Request<pb::ReadStateRequest>) -> Reply<pb::ReadStateResponse> {
        Err(Status::unimplemented("only Subscribe"))
    }
}

fn request() -> SubscribeRequest {
    SubscribeRequest { stream: "erc20_transfers".into(), no_follow: true, ..Default::default() }
}

fn time(address: &str, messages: u64) -> Result<f64> {
    let mut reader = client(address).subscribe(request());
    let read = RUNTIME.spawn(async move {
        let mut count = 0;
        while let Some(batch) = reader.next_or_lost().await? {
            count += batch.events.iter().filter(|event| matches!(event.kind, EventKind::Data { .. })).count() as u64;
        }
        ensure!(count == messages, "{count} messages came, of {messages}");
        Ok(())
    });
    seconds(|| RUNTIME.block_on(read)?)
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    println!("| Replay | Bare tonic, MB/s | weir, MB/s | Messages a second |\n|---|--:|--:|--:|");
    for (transfers, blocks) in [(300, 10_000), (2, 100_000)] {
        let mut node = Node::start();
        let demo = format!("demo:interval=0,reorgs=0,holders=100000,transfers={transfers},seed={}", flags.seed);
        node.ok(&["source", "add", "chain", &demo, "--to", &blocks.to_string()]);
        node.ok(&["plugin", "load", &plugin("erc20_transfers")]);
        reach(&node, "erc20_transfers", blocks)?;
        rest(&node);
        node.restart();
        rest(&node);
        let responses: Vec<SubscribeResponse> = RUNTIME.block_on(async {
            let mut service = StreamsClient::connect(format!("http://{}", node.grpc)).await?;
            anyhow::Ok(service.subscribe(request()).await?.into_inner().try_collect().await?)
        })?;
        let bytes = responses.iter().map(SubscribeResponse::encoded_len).sum::<usize>() as f64;
        let bare = serve(Routes::new(StreamsServer::new(Bare(responses.into()))));
        let pair = |_| Ok([time(&bare.address, blocks)?, time(&node.grpc, blocks)?]);
        let times = (0..2 * flags.passes - 1).map(pair).collect::<Result<Vec<_>>>()?;
        let [bare, own] = [0, 1].map(|side| median(times.iter().map(|pair| pair[side])));
        let size = format!("messages of {:.1} KB", bytes / blocks as f64 / 1e3);
        println!("| {size} | {:.0} | {:.0} | {:.0} |", bytes / bare / 1e6, bytes / own / 1e6, blocks as f64 / own);
        goals.record(&format!("Replay over gRPC, {size}"), "bare tonic", AtLeast(70.0, "%"), 100.0 * bare / own);
    }
    Ok(())
}
