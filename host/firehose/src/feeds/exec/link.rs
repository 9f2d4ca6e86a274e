//! weir's end of a [relay](super::relay): reading the node's blocks, and saying which of them are stored.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use weir_chain::follow::Follower;

use super::relay::Order;
use crate::feeds::log::Text;
use crate::feeds::{Outlet, Probe};

/// The subcommand of this program that calls [`run_relay`](crate::feeds::run_relay).
pub const RELAY_COMMAND: &str = "relay";
/// The relay holds about this much text, since each round of forgetting waits for a commit.
const SETTLE_BYTES: u64 = 32 << 20;
const MAX_LOG_LINE_BYTES: u64 = 16 << 10;

#[derive(Clone)]
pub struct Orders(Arc<Mutex<UnixStream>>);

impl Orders {
    /// A relay that has gone needs no orders, and the end of its output says so.
    pub fn send(&self, order: &Order) {
        let _ = self.0.lock().write_all(format!("{}\n", serde_json::json!(order)).as_bytes());
    }
}

/// Dropping it has the relay stop the node, and save what is not stored.
struct Connection(UnixStream);

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A block that the relay still holds.
struct Unsettled {
    number: u64,
    hash: Bytes,
    bytes: Range<u64>,
}

pub struct Link {
    text: Text,
    pub orders: Orders,
    unsettled: Vec<Unsettled>,
    /// Where the last block's text ended.
    read_bytes: u64,
    ended: oneshot::Receiver<ExitStatus>,
    _connection: Connection,
}

impl Link {
    /// It waits for an earlier relay with this `folder` to end. All that is not a block goes to `log`.
    pub async fn launch(
        words: &[String],
        folder: Option<&Path>,
        log: impl Fn(&str) + Clone + Send + 'static,
    ) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // In a group of its own, it and the node hear of Ctrl-C only from weir, which is then still reading.
        let mut relay = (Command::new("/proc/self/exe").arg0("weir").arg(RELAY_COMMAND).args(folder))
            .arg("--")
            .args(words)
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let (stderr, (report, ended), say) = (relay.stderr.take(), oneshot::channel(), log.clone());
        let mut stderr = BufReader::new(stderr.context("the relay has no log")?);
        std::thread::spawn(move || {
            let mut line = Vec::new();
            while stderr.by_ref().take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
                say(String::from_utf8_lossy(&line).trim_end());
                line.clear();
            }
            relay.wait().map(|status| report.send(status))
        });

        let (orders, mut output) = (Orders(Arc::new(socket.try_clone()?.into())), BufReader::new(socket.try_clone()?));
        let _connection = Connection(socket);
        let output = weir_stream::blocking(move || {
            let mut refusal = String::new();
            ensure!(output.read_line(&mut refusal)? > 0, "its relay ended at once");
            ensure!(refusal == "\n", refusal.trim_end().to_owned());
            Ok(output)
        });
        let (output, forgetting) = (output.await?, orders.clone());
        let other = move |line: &str, bytes| {
            log(line);
            forgetting.send(&Order::Forget(bytes));
        };
        let text = Text::read(|| Ok(output), other);
        Ok(Self { text, orders, unsettled: Vec::new(), read_bytes: 0, ended, _connection })
    }

    pub async fn probe(&mut self, patience: std::time::Duration) -> Option<Probe> {
        self.text.probe(Some(patience)).await
    }

    /// Pushes blocks until the output ends, and says whether it did. If not, the stream takes no more.
    pub async fn drain(&mut self, outlet: &Outlet) -> Result<bool> {
        let mut settled_bytes = 0;
        while let Some((block, span)) = self.text.next().await? {
            self.read_bytes = span.bytes.end;
            let (number, hash) = (block.header.number, block.header.hash.clone());
            self.unsettled.push(Unsettled { number, hash, bytes: span.bytes });
            outlet.push(block).await.context(span.position)?;
            if self.read_bytes - settled_bytes >= SETTLE_BYTES {
                settled_bytes = self.read_bytes;
                if !self.settle(&outlet.follower).await {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Has the relay forget the blocks that are durable or of no more use, and says whether the stream still commits.
    /// It keeps those that only memory has: on a side branch, waiting for a parent, or past the source's end.
    pub async fn settle(&mut self, follower: &Follower) -> bool {
        let (first_open, to) = (follower.first_open_block(), follower.to().unwrap_or(u64::MAX));
        let is_placed = |it: &Unsettled| it.number <= to && (it.number < first_open || follower.is_canonical(&it.hash));
        let placed: Vec<bool> = self.unsettled.iter().map(is_placed).collect();
        let (is_flushed, mut placed) = (follower.flush().await.is_ok(), placed.into_iter());
        let last_final = follower.stream().status().finality.mark.number();
        let is_settled =
            |it: &mut Unsettled| (placed.next() == Some(true) && is_flushed) || Some(it.number) <= last_final;
        let settled: Vec<_> = self.unsettled.extract_if(.., is_settled).map(|block| block.bytes).collect();
        for run in settled.chunk_by(|one, next| one.end == next.start) {
            self.orders.send(&Order::Forget(run[0].start..run[run.len() - 1].end));
        }
        is_flushed
    }

    /// For an output that has ended: what follows its last block is of no use.
    pub fn forget_rest(&self) {
        self.orders.send(&Order::Forget(if self.unsettled.is_empty() { 0 } else { self.read_bytes }..u64::MAX));
    }

    /// Lets go of the relay. The node's status comes once it has stopped.
    pub fn close(self) -> oneshot::Receiver<ExitStatus> {
        self.ended
    }
}
