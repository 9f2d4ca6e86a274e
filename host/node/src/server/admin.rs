//! The `weir.v1.Admin` service.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use weir_stream::pb::admin_server::Admin;
use weir_stream::pb::{ExecuteRequest, ExecuteResponse};

use crate::graph::Node;

pub struct Service(pub Arc<Node>);

#[tonic::async_trait]
impl Admin for Service {
    async fn execute(&self, request: Request<ExecuteRequest>) -> Result<Response<ExecuteResponse>, Status> {
        let ExecuteRequest { command, module } = request.into_inner();
        let command = serde_json::from_str(&command).map_err(|error| {
            Status::invalid_argument(format!(
                "the node does not know this command: {error}\nhelp: use the same version of weir as the node"
            ))
        })?;
        // In a task of its own, so that a client that hangs up cannot leave a change half made.
        let node = self.0.clone();
        let outcome = tokio::spawn(async move { node.execute(command, module).await }).await;
        match outcome.map_err(|error| Status::internal(error.to_string()))? {
            Ok(report) => Ok(Response::new(ExecuteResponse { report: report.to_string() })),
            Err(error) => {
                // In a trailer, where HTTP/2 allows only so much and escapes take three bytes.
                let text = format!("{error:#}");
                Err(Status::failed_precondition(&text[..text.floor_char_boundary(4000)]))
            }
        }
    }
}
