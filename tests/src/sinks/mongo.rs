//! A MongoDB server: standalone, or a replica set of one.

use std::path::PathBuf;
use std::process::Command;

use futures::TryStreamExt;
use mongodb::Client;
use mongodb::bson::{Document, doc};
use tempfile::TempDir;

use super::{block_on, serve};
use crate::{Process, free_port, tool};

pub struct Mongo {
    pub port: u16,
    is_replica_set: bool,
    program: PathBuf,
    client: Client,
    process: Option<Process>,
    folder: TempDir,
}

impl Mongo {
    pub fn start(is_replica_set: bool) -> Option<Self> {
        let (program, port) = (tool("mongod")?, free_port());
        let url = format!("mongodb://127.0.0.1:{port}/?directConnection=true");
        let client = block_on(async { Client::with_uri_str(url).await }).expect("a client");
        let folder = TempDir::new().expect("a temporary folder");
        let mut server = Self { port, is_replica_set, program, client, process: None, folder };
        server.restart();
        Some(server)
    }

    /// Kills the server if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.process = None;
        let mut command = Command::new(&self.program);
        command.args(["--dbpath", ".", "--bind_ip", "127.0.0.1", "--nounixsocket", "--port", &self.port.to_string()]);
        command.args(["--wiredTigerCacheSizeGB", "1", "--setParameter", "enableTestCommands=1"]);
        command.args(["--setParameter", "diagnosticDataCollectionEnabled=false"]);
        if self.is_replica_set {
            command.args(["--replSet", "weir"]);
        }
        let members = [doc! {"_id": 0, "host": format!("127.0.0.1:{}", self.port)}];
        let is_ready = || {
            if std::net::TcpStream::connect(("127.0.0.1", self.port)).is_err() {
                return false;
            }
            if self.is_replica_set {
                let _ = self.try_command("admin", doc! {"replSetInitiate": {"_id": "weir", "members": &members[..]}});
            }
            let hello = self.try_command("admin", doc! {"hello": 1});
            hello.is_ok_and(|hello| hello.get_bool("isWritablePrimary").unwrap_or(false))
        };
        self.process = Some(serve(&mut command, self.folder.path(), is_ready));
    }

    pub fn url(&self, database: &str) -> String {
        format!("mongodb://127.0.0.1:{}/{database}", self.port)
    }

    #[track_caller]
    pub fn command(&self, database: &str, command: Document) -> Document {
        self.try_command(database, command).expect("a command that succeeds")
    }

    /// The documents that a command such as `find` or `aggregate` gives.
    #[track_caller]
    pub fn query(&self, database: &str, command: Document) -> Vec<Document> {
        let database = self.client.database(database);
        block_on(async { database.run_cursor_command(command).await?.try_collect().await }).expect("documents")
    }

    /// A whole collection, by `_id`.
    #[track_caller]
    pub fn documents(&self, database: &str, collection: &str) -> Vec<Document> {
        self.query(database, doc! {"find": collection, "sort": {"_id": 1}})
    }

    fn try_command(&self, database: &str, command: Document) -> mongodb::error::Result<Document> {
        block_on(async { self.client.database(database).run_command(command).await })
    }
}
