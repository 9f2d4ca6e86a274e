//! `fire-log:`, and the thread that reads a node's text for it and for `fire-exec:`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc};
use weir_chain::evm;

use super::{Outlet, Probe, Ready};
use crate::fire::{Item, Reader};

const READ_BYTES: usize = 256 << 10;
/// A node may take minutes to reach its first block, and adding a source must not.
const PROBE_TIME: Duration = Duration::from_secs(5);

/// Where a block lies in its input.
pub(super) struct Span {
    /// Of its last line, for people.
    pub position: String,
    /// All since the block or the `INIT` before it.
    pub bytes: Range<u64>,
}

enum Found {
    Init(String),
    Block(Box<Ready>, Span),
}

/// The blocks of one input, read on a thread of their own.
pub(super) struct Text {
    found: mpsc::Receiver<Result<Found>>,
    /// What a probe took.
    held: Option<Result<Found>>,
}

impl Text {
    /// Other lines go to `other`, with their places. The thread ends with the input, or at the first block that nobody takes.
    pub fn read<R: Read>(
        open: impl FnOnce() -> Result<R> + Send + 'static,
        other: impl Fn(&str, Range<u64>) + Send + 'static,
    ) -> Self {
        let (sender, found) = mpsc::channel(2);
        std::thread::spawn(move || {
            let read = || {
                let mut reader = Reader::new(BufReader::with_capacity(READ_BYTES, open()?));
                let mut start = 0;
                while let Some(item) = reader.read()? {
                    let line_bytes = reader.line_bytes();
                    let found = match item {
                        Item::Init(payload_type) => Found::Init(payload_type),
                        Item::Block(block) => {
                            let span = Span { position: reader.position(), bytes: start..line_bytes.end };
                            Found::Block(Ready::new(block).with_context(|| span.position.clone())?.into(), span)
                        }
                        Item::Other(line) => {
                            other(&line, line_bytes);
                            continue;
                        }
                    };
                    start = line_bytes.end;
                    if sender.blocking_send(Ok(found)).is_err() {
                        break;
                    }
                }
                Ok(())
            };
            if let Err(error) = read() {
                let _ = sender.blocking_send(Err(error));
            }
        });
        Self { found, held: None }
    }

    /// `None` if the input ends with nothing of the protocol. A fault in it is left for [`Text::next`] to report.
    pub async fn probe(&mut self, patience: Option<Duration>) -> Option<Probe> {
        let mut probe = None;
        let look = async {
            while self.held.is_none() {
                match self.found.recv().await? {
                    Ok(Found::Init(payload_type)) => probe = Some(Probe::before_blocks(&payload_type)),
                    other => self.held = Some(other),
                }
            }
            Some(())
        };
        let has_ended = tokio::time::timeout(patience.unwrap_or(Duration::MAX), look).await == Ok(None);
        match &self.held {
            Some(Ok(Found::Block(block, _))) => Some(block.probe()),
            _ => probe.or((!has_ended).then(|| Probe::before_blocks(evm::PAYLOAD_TYPE))),
        }
    }

    /// The next block. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<(Ready, Span)>> {
        loop {
            let found = if self.held.is_some() { self.held.take() } else { self.found.recv().await };
            match found.transpose()? {
                Some(Found::Init(_)) => {}
                Some(Found::Block(block, span)) => return Ok(Some((*block, span))),
                None => return Ok(None),
            }
        }
    }

    fn has_ended(&self) -> bool {
        self.held.is_none() && self.found.is_closed() && self.found.is_empty()
    }

    /// Pushes blocks until the input ends.
    async fn drain(&mut self, outlet: &Outlet) -> Result<()> {
        while let Some((block, span)) = self.next().await? {
            outlet.push(block).await.context(span.position)?;
        }
        Ok(())
    }
}

fn pass_over(line: &str, _: Range<u64>) {
    tracing::debug!("{line}");
}

/// What was read ahead of stdin or a named pipe cannot be read again, so it outlasts a probe and a pause.
static PIPES: LazyLock<parking_lot::Mutex<HashMap<String, Arc<Mutex<Text>>>>> = LazyLock::new(Default::default);

fn open(path: &str) -> Result<OwnedMutexGuard<Text>> {
    let own = path.to_owned();
    // Opening a named pipe waits for its writer, so the thread does it.
    let read = || match path {
        "-" => Text::read(|| Ok(io::stdin()), pass_over),
        _ => Text::read(|| Ok(File::open(own)?), pass_over),
    };
    if path != "-" {
        let metadata = std::fs::metadata(path).map_err(|error| anyhow!("cannot read {path}: {error}"))?;
        ensure!(!metadata.is_dir(), "{path} is a folder\nhelp: `bundles:` reads a folder of dbin files");
        if metadata.is_file() {
            return Ok(Arc::new(Mutex::new(read())).try_lock_owned()?);
        }
    }
    let mut pipes = PIPES.lock();
    // A named pipe can get another writer.
    pipes.retain(|path, text| path == "-" || !text.try_lock().is_ok_and(|text| text.has_ended()));
    let text = pipes.entry(path.into()).or_insert_with(|| Arc::new(Mutex::new(read()))).clone();
    text.try_lock_owned().ok().with_context(|| format!("another source is reading {}", name_of(path)))
}

fn name_of(path: &str) -> String {
    if path == "-" { "stdin".into() } else { path.into() }
}

pub(super) struct Log {
    path: String,
    text: Option<OwnedMutexGuard<Text>>,
}

impl Log {
    pub fn new(path: &str) -> Result<Self> {
        Ok(Self { path: weir_stream::secret::expand(path)?, text: None })
    }

    fn name(&self) -> String {
        name_of(&self.path)
    }

    fn text(&mut self) -> Result<&mut Text> {
        let text = self.text.take().map_or_else(|| open(&self.path), Ok)?;
        Ok(self.text.insert(text))
    }

    pub async fn probe(&mut self) -> Result<Probe> {
        let is_file = std::path::Path::new(&self.path).is_file();
        match self.text()?.probe((!is_file).then_some(PROBE_TIME)).await {
            Some(probe) => Ok(probe),
            None => bail!(
                "{} has no FIRE lines\nhelp: give the output of a node that has Firehose's tracer on",
                self.name()
            ),
        }
    }

    pub async fn run(mut self, outlet: &Outlet) -> Result<()> {
        let name = self.name();
        let text = self.text()?;
        outlet.set_running().await?;
        text.drain(outlet).await.with_context(|| name.clone())?;
        outlet.finish(&name)
    }
}
