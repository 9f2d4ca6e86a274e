//! The handle through which feeds reach one fork tree, and the thread that stores its decisions.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout_at;
use weir_stream::{Mark, Space, Stream, Writer};

use super::recorder::Recorder;
use super::{ForkTree, Header, OnForked, Placed, Step};

/// Feeds wait while this much is not yet durable. One commit takes all that is queued.
const QUEUE_BYTES: usize = 8 << 20;
/// In final history, a commit waits for about this much, or until this long after the one before.
const GATHER_BYTES: std::ops::Range<usize> = 64 << 10..QUEUE_BYTES / 2;
const GATHER_TIME: Duration = Duration::from_millis(200);
/// What a block costs the queue beside its body.
const BLOCK_OVERHEAD: usize = 512;

/// Evictions and prunings wait for the writer's next commit, so an idle one commits this often.
pub const IDLE_COMMIT: Duration = Duration::from_secs(1);

/// A block as it is stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Body {
    pub payload: Bytes,
    pub view: Bytes,
}

impl Body {
    fn bytes(&self) -> usize {
        self.payload.len() + self.view.len()
    }
}

#[derive(Clone)]
pub struct Options {
    /// The last block to store.
    pub to: Option<u64>,
    /// An empty stream starts at the first block that comes, and its coverage is set to match.
    pub adopt_start: bool,
    /// For the hashes of blocks that have no message. The keys start with `h`.
    pub space: Space,
    pub on_forked: Option<OnForked>,
}

enum Command {
    Record(Vec<Step<Option<Body>>>, Option<OwnedSemaphorePermit>),
    StartAt(u64),
    Flush(oneshot::Sender<()>),
    Stop,
}

struct State {
    tree: ForkTree<Option<Body>>,
    adopt_start: bool,
}

/// Shared by all the feeds of one stream. Its methods may be cancelled at any point.
#[derive(Clone)]
pub struct Follower {
    state: Arc<Mutex<State>>,
    commands: mpsc::UnboundedSender<Command>,
    room: Arc<Semaphore>,
    stream: Stream,
    to: Option<u64>,
}

/// Follows a chain into `writer` until `feeds` ends, block `to` is final, or the store fails.
/// When it returns, all that was decided is durable and the writer is dropped.
pub async fn follow<Feeds: Future<Output = Result<()>>>(
    writer: Writer,
    options: Options,
    feeds: impl FnOnce(Follower) -> Feeds,
) -> Result<()> {
    let (stream, to, adopt_start) = (writer.stream().clone(), options.to, options.adopt_start);
    let (recorder, tree) = tokio::task::spawn_blocking(|| Recorder::open(writer, options)).await??;
    if recorder.is_done() {
        return Ok(());
    }
    let (commands, queue) = mpsc::unbounded_channel();
    let mut recording = tokio::task::spawn_blocking(|| record(recorder, queue));
    let state = State { adopt_start: adopt_start && tree.tip().is_none(), tree };
    let room = Arc::new(Semaphore::new(QUEUE_BYTES));
    let follower = Follower { state: Arc::new(Mutex::new(state)), commands: commands.clone(), room, stream, to };
    let nudge = async {
        loop {
            tokio::time::sleep(IDLE_COMMIT).await;
            let _ = commands.send(Command::Record(Vec::new(), None));
        }
    };
    let fed = tokio::select! {
        never = nudge => never,
        ended = &mut recording => return ended?.map(drop),
        fed = feeds(follower) => fed,
    };
    let _ = commands.send(Command::Stop);
    let is_done = recording.await??;
    if is_done { Ok(()) } else { fed }
}

/// Says whether it reached block `to`.
fn record(mut recorder: Recorder, mut queue: mpsc::UnboundedReceiver<Command>) -> Result<bool> {
    let (mut commands, mut stop, mut committed) = (Vec::new(), false, Instant::now());
    let (mut permits, mut waiters) = (Vec::new(), Vec::new());
    while !stop && !recorder.is_done() && queue.blocking_recv_many(&mut commands, usize::MAX) > 0 {
        while !commands.is_empty() {
            for command in commands.drain(..) {
                match command {
                    Command::Record(steps, permit) => {
                        steps.into_iter().try_for_each(|step| recorder.record(step))?;
                        permits.extend(permit);
                    }
                    Command::StartAt(block) => recorder.start_at(block),
                    Command::Flush(waiter) => waiters.push(waiter),
                    Command::Stop => stop = true,
                }
            }
            let bytes: usize = permits.iter().map(OwnedSemaphorePermit::num_permits).sum();
            let is_awaited = stop || recorder.is_done() || !waiters.is_empty();
            if !is_awaited && recorder.is_all_final() && GATHER_BYTES.contains(&bytes) {
                let more = queue.recv_many(&mut commands, usize::MAX);
                let _ = Handle::current().block_on(async { timeout_at((committed + GATHER_TIME).into(), more).await });
            }
        }
        recorder.commit()?;
        committed = Instant::now();
        permits.clear();
        waiters.drain(..).for_each(|waiter| _ = waiter.send(()));
    }
    Ok(recorder.is_done())
}

impl Follower {
    /// The stream as far as it is durable.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn to(&self) -> Option<u64> {
        self.to
    }

    /// The newest canonical block, durable or not.
    pub fn tip(&self) -> Option<Header> {
        self.lock().tree.tip().cloned()
    }

    pub fn last_final(&self) -> Option<Header> {
        self.lock().tree.last_final().cloned()
    }

    /// The height after the tip, or the stream's first.
    pub fn next_block(&self) -> u64 {
        let tree = &self.lock().tree;
        tree.tip().map_or(tree.first(), |tip| tip.number + 1)
    }

    /// The lowest height that can still change. A feed that cannot be asked for parents resumes here.
    pub fn first_open_block(&self) -> u64 {
        let tree = &self.lock().tree;
        tree.last_final().map_or(tree.first(), |last| last.number + 1)
    }

    /// See [`ForkTree::is_canonical`].
    pub fn is_canonical(&self, hash: &[u8]) -> bool {
        self.lock().tree.is_canonical(hash)
    }

    /// See [`ForkTree::hole`].
    pub fn hole(&self) -> Option<u64> {
        self.lock().tree.hole()
    }

    /// Offers a block; the longest branch wins. One with no body moves progress only.
    /// It waits while the disk is behind, and fails with a [`ForkError`](super::ForkError).
    pub async fn push(&self, header: Header, body: Option<Body>) -> Result<Placed> {
        let bytes = body.as_ref().map_or(0, Body::bytes) + BLOCK_OVERHEAD;
        let permit = self.reserve(bytes).await?;
        let mut state = self.lock();
        if std::mem::take(&mut state.adopt_start) && header.number > state.tree.first() {
            state.tree = ForkTree::new(header.number);
            self.send(Command::StartAt(header.number));
        }
        let placed = state.tree.insert(header, body, bytes);
        self.send(Command::Record(state.tree.take_steps(), Some(permit)));
        Ok(placed?)
    }

    /// See [`ForkTree::choose`].
    pub fn choose(&self, hash: &[u8]) -> Result<Placed> {
        Ok(self.decide(|tree| tree.choose(hash))?)
    }

    /// See [`ForkTree::finalize`].
    pub fn finalize(&self, by: &[u8], number: u64) {
        self.decide(|tree| tree.finalize(by, number));
    }

    /// Adds a stretch of final history, of which only some blocks have bodies, and which ends at `through`.
    /// The caller has checked that it descends from the tip, and is the only feed.
    pub async fn push_final(&self, blocks: Vec<(Mark, Body)>, through: &Mark) -> Result<()> {
        let permit = self.reserve(blocks.iter().map(|(_, body)| body.bytes() + BLOCK_OVERHEAD).sum()).await?;
        let mut steps: Vec<_> = blocks.into_iter().map(|(mark, body)| Step::Apply(mark, Some(body))).collect();
        let tree = &mut self.lock().tree;
        tree.skip_to(through);
        steps.extend(tree.take_steps());
        self.send(Command::Record(steps, Some(permit)));
        Ok(())
    }

    /// Waits until all that has been decided is durable.
    pub async fn flush(&self) -> Result<()> {
        let (waiter, flushed) = oneshot::channel();
        self.send(Command::Flush(waiter));
        flushed.await.context("the stream's writer has stopped")
    }

    async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        Ok(self.room.clone().acquire_many_owned(bytes.min(QUEUE_BYTES) as u32).await?)
    }

    fn decide<R>(&self, change: impl FnOnce(&mut ForkTree<Option<Body>>) -> R) -> R {
        let tree = &mut self.lock().tree;
        let result = change(tree);
        self.send(Command::Record(tree.take_steps(), None));
        result
    }

    /// Steps are sent with the tree locked, which keeps them in order. If the writer has stopped, [`follow`] says why.
    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
