//! A PostgreSQL server with its default settings.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::serve;
use crate::{Process, free_port, succeed, tool};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub port: u16,
    programs: PathBuf,
    process: Option<Process>,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Option<Self> {
        let programs = tool("initdb")?.canonicalize().ok()?.parent()?.to_owned();
        let folder = TempDir::new().expect("a temporary folder");
        let mut server = Self { port: free_port(), programs, process: None, folder };
        server.give(server.folder.path());
        let setup = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"];
        succeed(server.program("initdb").args(setup));
        server.restart();
        Some(server)
    }

    /// Crashes the server if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.crash();
        let mut command = self.program("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()]);
        let is_ready = || self.psql("postgres", "SELECT").output().is_ok_and(|output| output.status.success());
        self.process = Some(serve(&mut command, self.folder.path(), is_ready));
    }

    /// Stops every process of the server with no checkpoint. SIGKILL would orphan its children.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = kill_process(Pid::from_child(&process.0), Signal::QUIT);
            let _ = process.0.wait();
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("a running server").0.id()
    }

    /// The folder of its own programs, such as `psql`.
    pub fn programs(&self) -> &Path {
        &self.programs
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Hands a file to the user that the server runs as.
    pub fn give(&self, path: &Path) {
        if geteuid().is_root() {
            std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).expect("change a file's owner");
        }
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    /// Creates a database, and returns its URL.
    #[track_caller]
    pub fn create(&self, database: &str) -> String {
        self.sql("postgres", &format!("CREATE DATABASE {database}"));
        self.url(database)
    }

    /// One line a row, with `|` between cells.
    #[track_caller]
    pub fn sql(&self, database: &str, sql: &str) -> String {
        succeed(&mut self.psql(database, sql)).trim_end().into()
    }

    fn psql(&self, database: &str, sql: &str) -> Command {
        let mut command = Command::new(self.programs.join("psql"));
        command.args(["-XAtq", "-c", sql, &self.url(database)]).env("PGTZ", "UTC").env("PGCLIENTENCODING", "UTF8");
        command
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.current_dir(self.folder.path());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
