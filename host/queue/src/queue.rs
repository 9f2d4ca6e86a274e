//! What a queue is in NATS: a stream of jobs with one consumer, and a subject for what workers report.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy};
use async_nats::{Client, jetstream};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weir_stream::secret;

use crate::Address;

/// A worker says this often that it lives, and that it still has its jobs.
pub const PULSE: Duration = Duration::from_secs(2);
/// A worker that is silent for this long is taken for dead, and another gets its jobs.
pub const SILENCE: Duration = Duration::from_secs(10);
/// A job that nobody asks for any more is dropped after this.
const JOB_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const CONSUMER: &str = "workers";

#[derive(Clone)]
pub struct Job {
    /// Names the format of the body, with its version.
    pub kind: String,
    /// The same only for jobs with the same result. It has letters and digits alone.
    pub key: String,
    /// For people, such as `blocks 0 to 999`.
    pub label: String,
    pub body: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// A worker that leaves has no slots.
    Alive {
        worker: u64,
        slots: usize,
    },
    Ended {
        key: String,
        failure: Option<String>,
    },
}

#[derive(Clone)]
pub struct Queue {
    pub address: Address,
    name: String,
}

/// Checks that a queue can be used, and creates it if need be.
pub async fn check(url: &str) -> Result<()> {
    let queue = Queue::parse(url)?;
    queue.open(&queue.address.connect().await?).await.map(drop)
}

impl Queue {
    pub fn parse(url: &str) -> Result<Self> {
        let address = Address::parse(&secret::expand(url)?).context("cannot use --queue")?;
        let name = address.path().unwrap_or_else(|| "default".into());
        weir_stream::check_name(&name).context("the path of --queue names the queue")?;
        Ok(Self { address, name })
    }

    pub fn reports(&self) -> String {
        format!("weir-work.{}.reports", self.name)
    }

    fn jobs(&self) -> String {
        format!("weir-work.{}.jobs.", self.name)
    }

    /// Each job has a subject of its own, which holds one message, so asking twice queues it once.
    pub fn subject_of(&self, job: &Job) -> String {
        format!("{}{}.{}", self.jobs(), job.kind, job.key)
    }

    /// The kind and the key.
    pub fn parse_subject<'a>(&self, subject: &'a str) -> Option<(&'a str, &'a str)> {
        subject.strip_prefix(&self.jobs())?.split_once('.')
    }

    /// Creates what is missing. What exists keeps its settings, such as its replicas.
    pub async fn open(&self, client: &Client) -> Result<PullConsumer> {
        let stream = Config {
            name: format!("weir-work-{}", self.name),
            subjects: vec![self.jobs() + ">"],
            retention: RetentionPolicy::WorkQueue,
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            discard_new_per_subject: true,
            max_age: JOB_LIFETIME,
            ..Config::default()
        };
        let consumer = pull::Config {
            durable_name: Some(CONSUMER.into()),
            ack_wait: SILENCE,
            max_ack_pending: -1,
            max_waiting: 1 << 16,
            ..pull::Config::default()
        };
        let failed = |error: &dyn std::error::Error| {
            let server = self.address.server();
            anyhow!(
                "cannot open the queue at {server}: {error}\nhelp: it needs JetStream (`nats-server -js`), 2.9 or later"
            )
        };
        let stream =
            jetstream::new(client.clone()).get_or_create_stream(stream).await.map_err(|error| failed(&error))?;
        stream.get_or_create_consumer(CONSUMER, consumer).await.map_err(|error| failed(&error))
    }
}
