//! The real `weir` binary, driven as a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, failure, free_port, json_lines, plugin, status_figure, succeed, wait_for};

/// `WEIR_BIN`, or else the binary that was built beside this program.
fn binary() -> PathBuf {
    std::env::var_os("WEIR_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let own = std::env::current_exe().expect("this program's path");
        let mut beside = own.ancestors().skip(1).take(2).map(|folder| folder.join("weir"));
        beside.find(|path| path.is_file()).expect("the weir binary; run `cargo build` first")
    })
}

/// A `weir` command on the data folder `data`.
pub fn weir(data: &Path) -> Command {
    let mut command = Command::new(binary());
    command.env("WEIR_DATA_DIR", data).stdin(Stdio::null());
    // Shared, so that each module is compiled once for the whole test run.
    command.env("WEIR_CACHE_DIR", crate::checkout().join("target/compile-cache"));
    command
}

/// `weir serve` on a data folder of its own. It keeps its addresses across restarts.
pub struct Node {
    /// `127.0.0.1:PORT`.
    pub grpc: String,
    pub http: String,
    args: Vec<String>,
    variables: Vec<(&'static str, String)>,
    cap_mib: Option<u64>,
    process: Option<Process>,
    folder: TempDir,
}

impl Node {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With more arguments for `serve`.
    pub fn start_with(args: &[&str]) -> Self {
        Self::start_in(Vec::new(), args)
    }

    /// With variables too, which it keeps across restarts.
    pub fn start_in(variables: Vec<(&'static str, String)>, args: &[&str]) -> Self {
        let address = || format!("127.0.0.1:{}", free_port());
        let args = args.iter().map(|arg| arg.to_string()).collect();
        let folder = TempDir::new().expect("a temporary folder");
        let mut node = Self { grpc: address(), http: address(), args, variables, cap_mib: None, process: None, folder };
        node.restart();
        node
    }

    /// A node that the kernel refuses more than `mib` of writable memory, beyond what it has mapped once it has started.
    /// That is mostly the sandbox's pool, which is reserved and untouched. A restart lifts the cap.
    pub fn start_capped(mib: u64, mut variables: Vec<(&'static str, String)>, args: &[&str]) -> Self {
        // mimalloc would otherwise reserve a gigabyte at once, within which no cap is felt.
        variables.push(("MIMALLOC_ARENA_RESERVE", "32MiB".into()));
        let mut node = Self::start_in(variables, args);
        // The pool is made for the first module, even one that is refused.
        let empty = node.folder.path().join("empty.wasm");
        fs::write(&empty, "").expect("a file");
        node.fails(&["plugin", "load", &empty.display().to_string()]);
        let bytes = Some((node.memory_mib("VmData") + mib) << 20);
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Pid::from_raw(node.pid() as i32), Resource::Data, limit).expect("limit a child");
        node.cap_mib = Some(mib);
        node
    }

    /// For a node of [`Node::start_capped`]: it lives, and all that it has had resident at once is under the cap too.
    #[track_caller]
    pub fn assert_stayed_under_cap(&self) {
        let peak = self.memory_mib("VmHWM");
        assert!(Some(peak) < self.cap_mib, "the node took {peak} MiB");
        assert!(!self.log().contains("panicked at host"), "{}", self.log());
    }

    /// Kills the node if it runs, starts it, and waits until it answers.
    pub fn restart(&mut self) {
        self.launch(&[]);
        wait_for("the node to answer", || {
            assert!(self.ended().is_none(), "the node stopped");
            self.command(&["status"]).output().ok().filter(|output| output.status.success())
        });
    }

    /// Kills the node if it runs, and starts it with these variables. It does not wait.
    pub fn launch(&mut self, variables: &[(&str, String)]) {
        self.kill();
        let log =
            fs::File::options().create(true).append(true).open(self.folder.path().join("log")).expect("a log file");
        let mut command = self.command(&["serve", "--grpc", &self.grpc, "--http", &self.http]);
        command.envs(self.variables.iter().cloned());
        self.process = Some(Process::spawn(
            command.args(&self.args).envs(variables.iter().cloned()).stdout(Stdio::null()).stderr(log),
        ));
    }

    /// How it ended, if it has done so by itself.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.process.as_mut().expect("a started node").0.try_wait().expect("the node's status")
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// A clean shutdown.
    pub fn stop(&mut self) -> ExitStatus {
        self.process.take().expect("a running node").terminate()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("a running node").0.id()
    }

    /// A line of `/proc/PID/status`, such as `VmHWM`, the most that it has had resident.
    pub fn memory_mib(&self, field: &str) -> u64 {
        status_figure(self.pid(), field) >> 10
    }

    /// Loads the transfers and the balances of the stream `chain`, and `diamond`, which reads both.
    #[track_caller]
    pub fn load_diamond(&self) {
        for name in ["erc20_transfers", "erc20_balances"] {
            self.ok(&["plugin", "load", &plugin(name), "--input", "chain"]);
        }
        self.ok(&["plugin", "load", &plugin("diamond"), "--input", "erc20_transfers", "--input", "erc20_balances"]);
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// All that the node has written to stderr.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = weir(&self.data_dir());
        command.args(args);
        command
    }

    /// Runs a command that must succeed, and returns its stdout.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        succeed(&mut self.command(args))
    }

    /// Runs a command that must fail with status 1, and returns its stderr.
    #[track_caller]
    pub fn fails(&self, args: &[&str]) -> String {
        failure(&mut self.command(args))
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&succeed(self.command(args).arg("--json"))).expect("a JSON report")
    }

    /// One entry of `weir status`, where `kind` is `sources`, `plugins` or `sinks`.
    #[track_caller]
    pub fn part(&self, kind: &str, name: &str) -> Value {
        let status = self.json(&["status"]);
        let found = status[kind].as_array().and_then(|parts| parts.iter().find(|part| part["name"] == name));
        found.unwrap_or_else(|| panic!("{name} is not among the {kind}: {status}")).clone()
    }

    /// Waits for a part to be `running`, `retrying`, `halted`, `paused` or `done`, and returns its entry.
    #[track_caller]
    pub fn wait_for_state(&self, kind: &str, name: &str, state: &str) -> Value {
        wait_for(&format!("{name} to be {state}"), || Some(self.part(kind, name)).filter(|part| part["state"] == state))
    }

    /// `weir stream info`.
    #[track_caller]
    pub fn info(&self, stream: &str) -> Value {
        self.json(&["stream", "info", stream])
    }

    /// Waits until the stream is complete through `block`, and returns its info.
    #[track_caller]
    pub fn wait_for_block(&self, stream: &str, block: u64) -> Value {
        wait_for(&format!("{stream} to reach block {block}"), || {
            Some(self.info(stream)).filter(|info| info["progress"]["block"]["number"].as_u64() >= Some(block))
        })
    }

    /// The stream's data events as they stand now.
    #[track_caller]
    pub fn data(&self, stream: &str) -> Vec<Value> {
        let mut kept = Vec::new();
        for event in json_lines(&self.ok(&["stream", "tail", stream, "--from", "0", "--no-follow", "--json"])) {
            match event["type"].as_str() {
                Some("data") => kept.push(event),
                Some("invalidate") => kept.truncate(event["sequence"].as_u64().expect("a sequence") as usize),
                _ => {}
            }
        }
        kept
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the node's log ---\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
