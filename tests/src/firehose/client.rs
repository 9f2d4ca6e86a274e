//! A blocking client of `sf.firehose.v2`, and a way to serve it in this process.

use std::sync::LazyLock;

use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Status, Streaming};
use weir_firehose::pb::firehose::endpoint_info_client::EndpointInfoClient;
use weir_firehose::pb::firehose::fetch_client::FetchClient;
use weir_firehose::pb::firehose::single_block_request::Reference;
use weir_firehose::pb::firehose::stream_client::StreamClient;
use weir_firehose::pb::firehose::{
    InfoRequest, InfoResponse, Request, Response, SingleBlockRequest, SingleBlockResponse,
};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime"));

fn wait<T>(work: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(crate::PATIENCE, work).await }).expect("an answer in time")
}

/// A gRPC server on loopback, until it is dropped.
pub struct Served {
    pub address: String,
    _task: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

pub fn serve(routes: Routes) -> Served {
    let _inside = RUNTIME.enter();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a port").with_nodelay(Some(true));
    let address = incoming.local_addr().expect("an address").to_string();
    let task = tokio::spawn(Server::builder().add_routes(routes).serve_with_incoming(incoming));
    Served { address, _task: AbortOnDropHandle::new(task) }
}

pub struct Client {
    channel: Channel,
    /// For the `weir-stream` header.
    pub stream: Option<&'static str>,
}

/// The responses of one call. It ends when the server ends it.
pub struct Responses(Streaming<Response>);

impl Iterator for Responses {
    type Item = Result<Response, Status>;

    fn next(&mut self) -> Option<Self::Item> {
        wait(self.0.message()).transpose()
    }
}

impl Client {
    pub fn new(address: &str) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).expect("an address");
        let endpoint = endpoint.initial_stream_window_size(8 << 20).initial_connection_window_size(8 << 20);
        Self { channel: wait(endpoint.connect()).expect("connect"), stream: None }
    }

    fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Some(stream) = self.stream {
            request.metadata_mut().insert(weir_firehose::server::STREAM_HEADER, stream.parse().expect("a name"));
        }
        request
    }

    pub fn blocks(&self, request: Request) -> Result<Responses, Status> {
        let mut client = StreamClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        Ok(Responses(wait(client.blocks(self.request(request)))?.into_inner()))
    }

    /// All responses of a call that has a stop block, or its error.
    pub fn all(&self, request: Request) -> Result<Vec<Response>, Status> {
        self.blocks(request)?.collect()
    }

    pub fn fetch(&self, reference: Reference) -> Result<SingleBlockResponse, Status> {
        let request = self.request(SingleBlockRequest { reference: Some(reference), transforms: Vec::new() });
        let mut client = FetchClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        Ok(wait(client.block(request))?.into_inner())
    }

    pub fn info(&self) -> Result<InfoResponse, Status> {
        Ok(wait(EndpointInfoClient::new(self.channel.clone()).info(self.request(InfoRequest {})))?.into_inner())
    }
}

/// A request for the blocks from `start` to `stop`.
pub fn range(start: i64, stop: u64) -> Request {
    Request { start_block_num: start, stop_block_num: stop, ..Request::default() }
}
