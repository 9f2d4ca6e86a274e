//! A worker's side of the queue: taking jobs, holding on to them, and reporting their ends.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::Client;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{AckKind, Message};
use bytes::Bytes;
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::queue::{PULSE, Queue, Report};

/// A request for a job is renewed this often, as a server that restarts forgets it.
const PULL_TIME: Duration = Duration::from_secs(5);
/// A job that has outlived this many workers may be what kills them, so the node hears of it.
const MOST_DELIVERIES: i64 = 5;
const MAX_FAILURE_BYTES: usize = 4 << 10;

struct Worker<Run> {
    queue: Queue,
    client: Client,
    run: Run,
    stop: CancellationToken,
}

/// Runs up to `slots` jobs at a time until `stop`, and then hands back those that it has.
/// `run` takes a job's kind and body, and says what it did. It fails only if the queue cannot be reached at the start.
pub async fn serve(
    url: &str,
    slots: usize,
    stop: CancellationToken,
    run: impl AsyncFn(&str, Bytes) -> Result<String>,
) -> Result<()> {
    let queue = Queue::parse(url)?;
    let client = queue.address.connect().await?;
    let consumer = queue.open(&client).await?;
    tracing::info!("taking up to {slots} jobs at a time from {}", queue.address.server());
    let (worker, id) = (Worker { queue, client, run, stop }, rand::random());
    let pulse = async {
        loop {
            worker.report(&Report::Alive { worker: id, slots }).await;
            sleep(PULSE).await;
        }
    };
    tokio::select! {
        _ = join_all((0..slots).map(|_| worker.fill_slot(consumer.clone()))) => {}
        never = pulse => never,
    }
    let farewell = async {
        worker.report(&Report::Alive { worker: id, slots: 0 }).await;
        worker.client.flush().await
    };
    let _ = timeout(PULSE, farewell).await;
    Ok(())
}

impl<Run: AsyncFn(&str, Bytes) -> Result<String>> Worker<Run> {
    async fn fill_slot(&self, mut consumer: PullConsumer) {
        while let Some(taken) = self.stop.run_until_cancelled(take(&consumer)).await {
            match taken {
                Ok(Some(message)) => self.work_on(message).await,
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!("cannot take a job: {error:#}");
                    let reopen = sleep(PULSE).then(|()| self.queue.open(&self.client));
                    match self.stop.run_until_cancelled(reopen).await {
                        Some(Ok(reopened)) => consumer = reopened,
                        Some(Err(error)) => tracing::warn!("{error:#}"),
                        None => {}
                    }
                }
            }
        }
    }

    async fn work_on(&self, message: Message) {
        let (kind, key) = self.queue.parse_subject(&message.subject).unwrap_or_default();
        let work = async {
            let lost = message.info().map_or(0, |info| info.delivered - 1);
            ensure!(
                lost < MOST_DELIVERIES,
                "{lost} workers stopped while they ran it\nhelp: check their memory and logs"
            );
            let ran = AssertUnwindSafe((self.run)(kind, message.payload.clone())).catch_unwind().await;
            ran.ok().context("weir's own code panicked; the worker's log has the details")?
        };
        let hold = async {
            loop {
                sleep(PULSE).await;
                let _ = message.ack_with(AckKind::Progress).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            () = self.stop.cancelled() => return drop(timeout(PULSE, message.ack_with(AckKind::Nak(None))).await),
            outcome = work => outcome,
            never = hold => never,
        };
        let failure = outcome.inspect(|done| tracing::info!("{done}")).err().map(|error| {
            tracing::warn!("a job failed: {error:#}");
            let text = format!("{error:#}");
            text[..text.floor_char_boundary(MAX_FAILURE_BYTES)].to_owned()
        });
        // A job that failed leaves the queue too. Its node asks again, if it still wants it.
        let _ = timeout(PULSE, message.double_ack()).await;
        self.report(&Report::Ended { key: key.into(), failure }).await;
    }

    async fn report(&self, report: &Report) {
        let publish = self.client.publish(self.queue.reports(), serde_json::to_vec(report).unwrap_or_default().into());
        let _ = timeout(PULSE, publish).await;
    }
}

async fn take(consumer: &PullConsumer) -> Result<Option<Message>> {
    let pull = async {
        let mut batch = consumer.batch().max_messages(1).expires(PULL_TIME).messages().await?;
        batch.next().await.transpose().map_err(|error| anyhow!(error))
    };
    timeout(PULL_TIME + PULSE, pull).await.context("the server is silent")?
}
