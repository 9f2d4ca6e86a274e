//! A node's side of the queue: the jobs that it waits for, in order.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, connection};
use futures::StreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::queue::{Job, PULSE, Queue, Report, SILENCE};

/// Jobs are queued ahead, so that workers go on while the first one is slow or waits for a dead worker.
const JOBS_PER_SLOT: usize = 8;
const FEWEST_JOBS: usize = 16;
const MOST_JOBS: usize = 4096;
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// What `weir status` shows of a backlog.
#[derive(Clone, Default, Serialize)]
pub struct Standing {
    pub workers: usize,
    /// Jobs that are asked for, and whose results the node has not taken.
    pub queued: usize,
    pub joined: u64,
    pub failures: u64,
    /// Why it is not getting on.
    #[serde(skip)]
    pub trouble: Option<String>,
}

#[derive(Default)]
struct Board {
    /// When each was last heard, and its slots.
    workers: HashMap<u64, (Instant, usize)>,
    /// Where to tell of each job's end, by its key.
    waiting: HashMap<String, mpsc::UnboundedSender<Option<String>>>,
    /// Why jobs last failed, in the order in which they are needed.
    failing: BTreeMap<u64, String>,
    failures: u64,
    unreachable: Option<String>,
}

impl Board {
    fn slots(&self) -> impl Iterator<Item = usize> {
        self.workers.values().filter(|(heard, slots)| heard.elapsed() < SILENCE && *slots > 0).map(|(_, slots)| *slots)
    }
}

#[derive(Clone)]
struct Desk {
    queue: Queue,
    board: Arc<Mutex<Board>>,
    /// `None` until reports can be heard.
    client: watch::Receiver<Option<Client>>,
}

/// Jobs enter the queue in order, since the node needs them so. Each waits for the turn before it to be dropped.
struct Turn {
    before: oneshot::Receiver<()>,
    _own: oneshot::Sender<()>,
}

/// It must be made inside a tokio runtime. Dropping it leaves its jobs in the queue, where they do no harm.
pub struct Backlog<T> {
    desk: Desk,
    jobs: VecDeque<AbortOnDropHandle<T>>,
    last_turn: oneshot::Receiver<()>,
    joined: u64,
    opened: Instant,
    _listener: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> Backlog<T> {
    /// It connects in the background, for as long as that takes.
    pub fn open(url: &str) -> Result<Self> {
        let (connected, client) = watch::channel(None);
        let desk = Desk { queue: Queue::parse(url)?, board: Arc::default(), client };
        let _listener = AbortOnDropHandle::new(tokio::spawn(desk.clone().listen(connected)));
        Ok(Self {
            desk,
            jobs: VecDeque::new(),
            last_turn: oneshot::channel().1,
            joined: 0,
            opened: Instant::now(),
            _listener,
        })
    }

    pub fn has_room(&self) -> bool {
        let slots = self.desk.board.lock().slots().fold(0, usize::saturating_add);
        self.jobs.len() < slots.saturating_mul(JOBS_PER_SLOT).clamp(FEWEST_JOBS, MOST_JOBS)
    }

    /// `find` gives the job's result, if the archive has it.
    pub fn push<Found>(&mut self, job: Job, find: impl Fn() -> Found + Send + Sync + 'static)
    where
        Found: Future<Output = Result<Option<T>>> + Send + 'static,
    {
        let place = self.joined + self.jobs.len() as u64;
        let (_own, over) = oneshot::channel();
        let turn = Turn { before: std::mem::replace(&mut self.last_turn, over), _own };
        self.jobs
            .push_back(AbortOnDropHandle::new(tokio::spawn(self.desk.clone().see_through(place, turn, job, find))));
    }

    /// The oldest job's result, or `None` if there is no job. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<T>> {
        let Some(job) = self.jobs.front_mut() else { return Ok(None) };
        let result = job.await;
        self.jobs.pop_front();
        self.joined += 1;
        Ok(Some(result?))
    }

    pub fn standing(&self) -> Standing {
        let (board, server) = (self.desk.board.lock(), self.desk.queue.address.server());
        let workers = board.slots().count();
        let is_cut_off = |client: &Client| client.connection_state() != connection::State::Connected;
        let lost = self.desk.client.borrow().as_ref().is_some_and(is_cut_off).then(|| format!("cannot reach {server}"));
        let deserted = (workers == 0 && self.opened.elapsed() > PULSE * 2)
            .then(|| format!("no worker serves the queue at {server}\nhelp: start `weir worker` with this --queue"));
        let trouble = board.unreachable.clone().or(lost).or(deserted).or(board.failing.values().next().cloned());
        let trouble = trouble.filter(|_| self.jobs.front().is_some_and(|job| !job.is_finished()));
        Standing { workers, queued: self.jobs.len(), joined: self.joined, failures: board.failures, trouble }
    }
}

impl Desk {
    async fn listen(self, connected: watch::Sender<Option<Client>>) {
        loop {
            let subscribe = async {
                let client = self.queue.address.connect().await?;
                self.queue.open(&client).await?;
                let reports = client.subscribe(self.queue.reports()).await?;
                connected.send_replace(Some(client));
                anyhow::Ok(reports)
            };
            let reports = subscribe.await;
            self.board.lock().unreachable = reports.as_ref().err().map(|error| format!("{error:#}"));
            if let Ok(mut reports) = reports {
                while let Some(message) = reports.next().await {
                    serde_json::from_slice(&message.payload).into_iter().for_each(|report| self.note(report));
                }
            }
            sleep(PULSE).await;
        }
    }

    fn note(&self, report: Report) {
        let mut board = self.board.lock();
        match report {
            Report::Alive { worker, slots } => {
                if board.workers.insert(worker, (Instant::now(), slots)).is_none() {
                    board.workers.retain(|_, (heard, _)| heard.elapsed() < SILENCE);
                }
            }
            Report::Ended { key, failure } => _ = board.waiting.get(&key).map(|waiting| waiting.send(failure)),
        }
    }

    /// Has a job done, however many tries that takes.
    async fn see_through<T, Found>(self, place: u64, turn: Turn, job: Job, find: impl Fn() -> Found) -> T
    where
        Found: Future<Output = Result<Option<T>>>,
    {
        let (tell, mut ends) = mpsc::unbounded_channel();
        self.board.lock().waiting.insert(job.key.clone(), tell);
        let (mut tries, mut turn) = (0, Some(turn));
        let result = loop {
            let (found, mut turn) = (find().await, turn.take());
            if let Some(turn) = &mut turn {
                let _ = (&mut turn.before).await;
            }
            let found = match (found, turn) {
                (Ok(None), turn) => match self.have_run(&job, turn, &mut ends).await {
                    Ok(()) => find().await,
                    Err(error) => Err(error),
                },
                (known, _) => known,
            };
            let elsewhere = "a worker ran it, but its result is not here\nhelp: give workers the node's archive";
            let error = match found.and_then(|found| found.context(elsewhere)) {
                Ok(result) => break result,
                Err(error) => error,
            };
            tries += 1;
            let reason = format!("the job for {} failed (try {tries}): {error:#}", job.label);
            if tries == 1 {
                tracing::warn!("{reason}");
            }
            {
                let mut board = self.board.lock();
                board.failing.insert(place, reason);
                board.failures += 1;
            }
            sleep(LONGEST_BACKOFF.min(Duration::from_millis(250 << tries.min(10)))).await;
        };
        let mut board = self.board.lock();
        board.waiting.remove(&job.key);
        board.failing.remove(&place);
        result
    }

    /// Keeps a job in the queue until a worker reports its end.
    async fn have_run(
        &self,
        job: &Job,
        mut turn: Option<Turn>,
        ends: &mut mpsc::UnboundedReceiver<Option<String>>,
    ) -> Result<()> {
        let client = self.client.clone().wait_for(Option::is_some).await?.clone().context("there is no connection")?;
        loop {
            if self.publish(&client, job).await.is_err() {
                // A server that has lost its data has lost the queue too.
                self.queue.open(&client).await?;
                self.publish(&client, job).await?;
            }
            drop(turn.take());
            // A report can be lost. The job is then queued again, and its worker finds it done.
            match timeout(SILENCE, ends.recv()).await {
                Ok(Some(Some(failure))) => bail!(failure),
                Ok(_) => return Ok(()),
                Err(_) => {}
            }
        }
    }

    async fn publish(&self, client: &Client, job: &Job) -> Result<()> {
        let (context, subject) = (jetstream::new(client.clone()), self.queue.subject_of(job));
        let Err(error) = async { context.publish(subject, job.body.clone()).await?.await }.await else { return Ok(()) };
        let refusal = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
        let is_queued = refusal.is_some_and(|refusal| {
            refusal.error_code() == ErrorCode::STREAM_STORE_FAILED && refusal.to_string().contains("per subject")
        });
        if is_queued { Ok(()) } else { Err(anyhow!("cannot queue it at {}: {error}", self.queue.address.server())) }
    }
}
