//! nats-server, with JetStream.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use async_nats::jetstream::{self, message::StreamMessage};
use serde_json::Value;
use tempfile::TempDir;

use super::{block_on, serve};
use crate::{Process, free_port, tool};

pub struct Nats {
    pub port: u16,
    program: PathBuf,
    args: Vec<String>,
    process: Option<Process>,
    folder: TempDir,
}

impl Nats {
    pub fn start() -> Option<Self> {
        Self::start_with(&[])
    }

    pub fn start_with(args: &[&str]) -> Option<Self> {
        let (program, folder) = (tool("nats-server")?, TempDir::new().expect("a temporary folder"));
        let args = args.iter().map(|arg| arg.to_string()).collect();
        let mut server = Self { port: free_port(), program, args, process: None, folder };
        server.restart();
        Some(server)
    }

    /// Kills the server if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.kill();
        let (mut command, port) = (Command::new(&self.program), self.port);
        command.args(["-js", "-a", "127.0.0.1", "-p", &port.to_string(), "-sd", "."]).args(&self.args);
        self.process =
            Some(serve(&mut command, self.folder.path(), || TcpStream::connect(("127.0.0.1", port)).is_ok()));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server, and starts it with no data.
    pub fn wipe(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.folder.path().join("jetstream")).expect("remove the server's data");
        self.restart();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("a running server").0.id()
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Runs `work` on a connection of its own.
    pub fn with<T: Send, Work: Future<Output = T> + Send>(
        &self,
        work: impl FnOnce(jetstream::Context) -> Work + Send,
    ) -> T {
        block_on(async { work(jetstream::new(async_nats::connect(self.url()).await.expect("a connection"))).await })
    }

    /// All that the stream of this subject holds, in order.
    pub fn messages(&self, subject: &str) -> Vec<StreamMessage> {
        self.with(|context| async move {
            let name = context.stream_by_subject(subject).await.expect("the subject's stream");
            let (stream, mut messages) = (context.get_stream(name).await.expect("a stream"), Vec::new());
            let state = &stream.cached_info().state;
            for sequence in state.first_sequence..state.first_sequence + state.messages {
                messages.push(stream.get_raw_message(sequence).await.expect("a message"));
            }
            messages
        })
    }

    pub fn events(&self, subject: &str) -> Vec<Value> {
        self.messages(subject).iter().map(|message| serde_json::from_slice(&message.payload).expect("JSON")).collect()
    }
}
