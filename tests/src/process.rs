//! Child processes that end with their test.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Killed with SIGKILL when dropped.
pub struct Process(pub Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")))
    }

    /// Sends SIGTERM, and waits.
    pub fn terminate(mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), Signal::TERM).expect("signal a child");
        crate::wait_for("a process to stop", || self.0.try_wait().expect("wait for a child"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Below the range that the system gives to outgoing connections, so that it stays free while its server restarts.
pub fn free_port() -> u16 {
    const PORTS: std::ops::Range<u16> = 10_000..22_000;
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(0..PORTS.len() as u16).into());
    let candidates = std::iter::repeat_with(|| PORTS.start + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u16);
    candidates.take(PORTS.len()).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("UTF-8 output")
}

/// Runs a command that must fail with status 1, and returns its stderr.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().expect("run a command");
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{command:?}: {stderr}");
    stderr
}

#[track_caller]
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}

/// The user and system time of a running process, its finished threads included.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("a running process");
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks: f64 = after_name.split_whitespace().skip(11).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// A figure of `/proc/PID/status`, such as `VmHWM`, the peak of resident memory in KiB.
pub fn status_figure(pid: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("a running process");
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect("a figure")
}

/// Runs the test called `name` again where its temporary folders share a disk of `mib`, and gives `None`. There it
/// gives that disk. The disk is in a mount namespace, which ends with the test.
pub fn on_small_disk(name: &str, mib: u64) -> Option<PathBuf> {
    const INSIDE: &str = "WEIR_SMALL_DISK";
    if let Some(disk) = std::env::var_os(INSIDE) {
        return Some(disk.into());
    }
    let disk = tempfile::TempDir::new().expect("a temporary folder");
    let inside = |program: &str| {
        let script = format!(r#"mount -t tmpfs -o size={mib}m tmpfs "$TMPDIR" && exec "$0" "$@""#);
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", &script, program]).env("TMPDIR", disk.path()).env(INSIDE, disk.path());
        command
    };
    if !inside("true").output().is_ok_and(|output| output.status.success()) {
        return crate::skip("the right to make a mount namespace");
    }
    let own = std::env::current_exe().expect("this program's path").display().to_string();
    let output = inside(&own).args(["--exact", name]).output().expect("run the test");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    None
}

/// Fills the disk that `folder` is on, until the file is dropped.
pub fn fill_disk(folder: &Path) -> File {
    let mut ballast = tempfile::tempfile_in(folder).expect("a temporary file");
    let error = std::io::copy(&mut std::io::repeat(1), &mut ballast).expect_err("the disk ends");
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    ballast
}
