//! The process that stands between weir and a node that it launches, and outlives a weir that is killed.
//!
//! It passes the node's output on, and holds each byte until weir says to forget it. Once weir has gone, it stops the
//! node and saves what it holds. The next relay sends that first.
//!
//! Its stdin is a socket. The first line that it writes there is empty, or says why the node did not start.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Once, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use weir_stream::disk;

/// After this a node that has not stopped is killed.
pub const GRACE: Duration = Duration::from_secs(30);
/// The node's own text, whose `INIT` gives its version.
const SAVED: &str = "output.fire";
const UNFINISHED: &str = "output.fire.new";
const PIECE_BYTES: usize = 64 << 10;

/// What weir tells the relay, as JSON Lines.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Stop,
    /// A range that ends at `u64::MAX` covers what the node has yet to print.
    Forget(Range<u64>),
}

/// The pieces of the output that weir has not stored, by their offsets.
#[derive(Default)]
struct Held {
    pieces: BTreeMap<u64, Bytes>,
    length: u64,
    is_closed: bool,
}

impl Held {
    fn push(&mut self, piece: Bytes) {
        let offset = self.length;
        self.length += piece.len() as u64;
        if !self.is_closed {
            self.pieces.insert(offset, piece);
        }
    }

    fn forget(&mut self, range: Range<u64>) {
        self.is_closed |= range.end == u64::MAX;
        for cut in [range.start, range.end] {
            if let Some((offset, piece)) = self.pieces.range_mut(..cut).next_back()
                && cut - offset < piece.len() as u64
            {
                let rest = piece.split_off((cut - offset) as usize);
                self.pieces.insert(cut, rest);
            }
        }
        self.pieces.extract_if(range, |_, _| true).for_each(drop);
    }
}

/// The node and all that it has started.
struct Group {
    /// The node is waited for last, so that its id names the group until then.
    id: Pid,
    stopping: Once,
    /// An empty piece ends the output, which a process that left the group could otherwise hold open.
    output: mpsc::SyncSender<Bytes>,
}

impl Group {
    fn stop(&self) {
        self.stopping.call_once(|| {
            let (id, output) = (self.id, self.output.clone());
            let _ = kill_process_group(id, Signal::TERM);
            thread::spawn(move || {
                thread::sleep(GRACE);
                let _ = kill_process_group(id, Signal::KILL);
                output.send(Bytes::new())
            });
        });
    }
}

/// Where the output is saved. A node is not launched while an earlier relay still has it.
struct Folder(File);

impl Folder {
    /// Also gives the whole lines that were saved there.
    fn take(path: &Path) -> io::Result<(Self, Bytes)> {
        disk::create_folder(path, 0o700)?;
        let folder = File::open(path)?;
        folder.lock()?;
        let mut saved = match fs::read(path.join(SAVED)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        saved.truncate(memchr::memrchr(b'\n', &saved).map_or(0, |last| last + 1));
        Ok((Self(folder), saved.into()))
    }

    fn save(&self, pieces: impl Iterator<Item = Bytes>) -> io::Result<()> {
        // By its handle, since its path may have passed to another source of the same name.
        rustix::process::fchdir(&self.0)?;
        let mut pieces = pieces.peekable();
        if pieces.peek().is_none() {
            return fs::remove_file(SAVED);
        }
        let mut file = once_there_is_room(|| File::create(UNFINISHED))?;
        for mut piece in pieces {
            while !piece.is_empty() {
                piece = piece.slice(once_there_is_room(|| file.write(&piece))?..);
            }
        }
        file.sync_all()?;
        fs::rename(UNFINISHED, SAVED)?;
        self.0.sync_all()
    }
}

/// A full disk may be the very reason why weir did not store these blocks.
fn once_there_is_room<T>(mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match write() {
            Err(error) if error.kind() == ErrorKind::StorageFull => thread::sleep(Duration::from_millis(500)),
            outcome => return outcome,
        }
    }
}

fn launch(folder: Option<&Path>, words: &[String]) -> Result<(Option<Folder>, Bytes, Child)> {
    let taken = folder.map(|path| Folder::take(path).with_context(|| format!("cannot use {}", path.display())));
    let (folder, saved) = taken.transpose()?.unzip();
    let (program, arguments) = words.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok((folder, saved.unwrap_or_default(), command.spawn()?))
}

/// The pieces that `input` gives, until it ends or fails.
fn pieces(mut input: impl Read) -> impl Iterator<Item = Bytes> {
    let mut buffer = vec![0; PIECE_BYTES];
    std::iter::from_fn(move || {
        loop {
            match input.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                read => return read.ok().filter(|count| *count > 0).map(|count| buffer[..count].to_vec().into()),
            }
        }
    })
}

/// Runs the node that `words` names until it has ended, and returns its exit code. With no `folder` it saves nothing.
pub fn run(folder: Option<PathBuf>, words: &[String]) -> Result<i32> {
    let mut weir = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let launched = launch(folder.as_deref(), words);
    let _ = writeln!(weir, "{}", launched.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default());
    let Ok((folder, saved, mut node)) = launched else { return Ok(1) };
    let (stdout, stderr) = node.stdout.take().zip(node.stderr.take()).context("the node has no output")?;

    // A node whose log has no reader would die before it had shut down.
    let (logging, logged) = mpsc::channel::<()>();
    thread::spawn(move || (pieces(stderr).for_each(|piece| _ = io::stderr().write_all(&piece)), logging));
    let (sender, output) = mpsc::sync_channel(4);
    let group = Arc::new(Group { id: Pid::from_child(&node), stopping: Once::new(), output: sender.clone() });
    let all = Some(saved).filter(|saved| !saved.is_empty()).into_iter().chain(pieces(stdout)).chain([Bytes::new()]);
    thread::spawn(move || { all }.try_for_each(|piece| sender.send(piece)));
    let mut output = output.into_iter().take_while(|piece| !piece.is_empty());

    let (held, orders) = (Mutex::new(Held::default()), BufReader::new(weir.try_clone()?));
    thread::scope(|scope| {
        scope.spawn(|| {
            for order in orders.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                match order {
                    Order::Stop => group.stop(),
                    Order::Forget(range) => held.lock().forget(range),
                }
            }
            group.stop();
        });
        let _ = output.try_for_each(|piece| {
            held.lock().push(piece.clone());
            weir.write_all(&piece)
        });
        let _ = weir.shutdown(Shutdown::Write);
        group.stop();
    });

    let Held { pieces, is_closed, .. } = held.into_inner();
    let mut unstored = pieces.into_values().chain(output.filter(|_| !is_closed));
    match folder.as_ref().map(|folder| folder.save(&mut unstored)) {
        Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
            let _ = writeln!(io::stderr(), "cannot save the blocks that weir has not stored: {error}");
        }
        _ => {}
    }
    unstored.for_each(drop);
    let status = node.wait()?;
    let _ = logged.recv_timeout(Duration::from_secs(1));
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_is_all_but_the_forgotten_ranges() {
        let mut held = Held::default();
        ["INIT ", "one tw", "o log", " three", " four"].into_iter().for_each(|piece| held.push(piece.into()));
        let text = |held: &Held| held.pieces.values().map(|piece| str::from_utf8(piece).unwrap()).collect::<String>();
        held.forget(13..17);
        held.forget(5..9);
        assert_eq!(text(&held), "INIT two three four");
        held.forget(9..23);
        assert_eq!(text(&held), "INIT four");
        held.forget(25..u64::MAX);
        held.push("more".into());
        assert_eq!(text(&held), "INIT fo");
    }
}
