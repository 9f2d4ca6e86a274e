//! `fire-exec:` launches an instrumented node, and keeps it running.
//!
//! A node prints each block once. So it is stopped with SIGTERM, and read until it has gone.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio_util::sync::CancellationToken;
use weir_chain::evm;
use weir_stream::secret;

use super::log::Text;
use super::{Outlet, Probe};
use crate::fire::CutShort;

/// After this a node that has not stopped is killed.
const GRACE: Duration = Duration::from_secs(30);
const PROBE_TIME: Duration = Duration::from_secs(5);
/// A node that has run this long is restarted without delay.
const STEADY_TIME: Duration = Duration::from_secs(60);
const MAX_LOG_LINE_BYTES: u64 = 16 << 10;

pub(super) fn describe(command: &str) -> String {
    let words = shell_words::split(command).unwrap_or_default();
    format!("{}{}", words.first().map_or("", String::as_str), if words.len() == 1 { "" } else { " …" })
}

/// A node and all that it has started.
struct Process(Option<Child>);

impl Process {
    fn terminate(&self) {
        // The child has not been waited for, so its id still names its group.
        self.0.iter().for_each(|child| _ = kill_process_group(Pid::from_child(child), Signal::TERM));
    }

    /// Ends the process within `grace`, on a thread, which outlives a caller that is dropped.
    fn end(&mut self, grace: Duration) -> tokio::sync::oneshot::Receiver<ExitStatus> {
        let (sender, ended) = tokio::sync::oneshot::channel();
        if let Some(mut child) = self.0.take() {
            std::thread::spawn(move || {
                let deadline = Instant::now() + grace;
                while child.try_wait().is_ok_and(|status| status.is_none()) {
                    if Instant::now() >= deadline {
                        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                    }
                    std::thread::sleep(Duration::from_millis(20));
                }
                child.wait().map(|status| sender.send(status))
            });
        }
        ended
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.terminate();
        self.end(GRACE);
    }
}

pub(super) struct Exec {
    /// As they were written, and with their variables expanded.
    program: String,
    words: Vec<String>,
    /// The values of those variables, which a node may well print.
    secrets: Vec<String>,
    running: Option<(Process, Text)>,
}

impl Exec {
    pub fn new(command: &str) -> Result<Self> {
        let written = shell_words::split(command).context("the command has a quote that is not closed")?;
        let words = written.iter().map(|word| secret::expand(word)).collect::<Result<_>>()?;
        let names = command.split("${").skip(1).filter_map(|rest| rest.split_once('}'));
        let secrets = names.filter_map(|(name, _)| std::env::var(name).ok()).filter(|value| value.len() > 3).collect();
        Ok(Self { program: written.first().context("the command is empty")?.clone(), words, secrets, running: None })
    }

    fn launch(&self) -> Result<(Process, Text)> {
        let mut command = Command::new(&self.words[0]);
        // In a group of its own, the node hears of Ctrl-C only from weir, which is then still reading.
        command.args(&self.words[1..]).process_group(0);
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let help = "help: check the path; the command is run directly, and not by a shell";
        let mut child = child.map_err(|error| anyhow!("cannot run `{}`: {error}\n{help}", self.program))?;
        let pipes = child.stdout.take().zip(child.stderr.take());
        let process = Process(Some(child));
        let (stdout, stderr) = pipes.context("the node has no output")?;
        let (program, secrets) = (self.program.clone(), self.secrets.clone());
        let log = move |line: &str| {
            let line = secrets.iter().fold(line.to_owned(), |line, secret| line.replace(secret, "…"));
            tracing::info!("{program}: {line}");
        };
        let text = Text::read(|| Ok(stdout), log.clone());
        std::thread::spawn(move || {
            let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
            while stderr.by_ref().take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
                log(String::from_utf8_lossy(&line).trim_end());
                line.clear();
            }
        });
        Ok((process, text))
    }

    pub async fn probe(&mut self) -> Result<Probe> {
        let launched = self.running.take().map_or_else(|| self.launch(), Ok)?;
        let probe = self.running.insert(launched).1.probe(Some(PROBE_TIME)).await;
        Ok(probe.unwrap_or_else(|| Probe::before_blocks(evm::PAYLOAD_TYPE)))
    }

    pub async fn run(mut self, outlet: &Outlet, stop: &CancellationToken) -> Result<()> {
        let mut delay = Duration::ZERO;
        while !stop.is_cancelled() {
            let (mut process, mut text) = self.running.take().map_or_else(|| self.launch(), Ok)?;
            let started = Instant::now();
            outlet.set_running().await?;
            let overdue = async {
                stop.cancelled().await;
                process.terminate();
                tokio::time::sleep(GRACE).await;
            };
            let read = tokio::select! {
                read = text.drain(outlet) => Some(read),
                () = overdue => None,
            };
            let grace = if read.is_some() { GRACE } else { Duration::ZERO };
            // A node that is blocked on its output cannot stop.
            drop(text);
            process.terminate();
            let status = process.end(grace).await.context("cannot wait for the node")?;
            match read {
                Some(Err(error)) if !error.is::<CutShort>() => {
                    return Err(error.context(format!("the output of `{}`", self.program)));
                }
                _ if stop.is_cancelled() || outlet.has_reached_end() => break,
                _ if started.elapsed() > STEADY_TIME => delay = Duration::ZERO,
                _ => {}
            }
            stop.run_until_cancelled(outlet.retry(anyhow!("`{}` ended ({status})", self.program), &mut delay)).await;
        }
        Ok(())
    }
}
