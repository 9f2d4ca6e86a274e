//! A running source or sink.

use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use weir_stream::{Activity, Phase};

use crate::command::Kind;

#[derive(Clone)]
pub struct Task {
    pub activity: Activity,
    cancel: CancellationToken,
    ended: CancellationToken,
}

impl Task {
    /// Runs what `start` returns. An error halts this part alone.
    pub fn spawn<F>(
        kind: Kind,
        name: &str,
        stop: &CancellationToken,
        start: impl FnOnce(Activity, CancellationToken) -> F,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let task = Self { activity: Activity::default(), cancel: stop.child_token(), ended: CancellationToken::new() };
        let work = AssertUnwindSafe(start(task.activity.clone(), task.cancel.clone())).catch_unwind();
        let (Self { activity, cancel, ended }, name) = (task.clone(), name.to_owned());
        tokio::spawn(async move {
            let _ended = ended.drop_guard();
            match work
                .await
                .unwrap_or_else(|_| Err(anyhow!("weir's own code panicked; the node's log has the details")))
            {
                Ok(()) if cancel.is_cancelled() => {}
                Ok(()) => activity.enter(Phase::Done),
                Err(error) => {
                    tracing::warn!(target: "weir_halts", "{kind} `{name}` halted: {error:#}");
                    activity.fail(Phase::Halted, &error);
                }
            }
        });
        task
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Returns once it has let go of its streams.
    pub async fn stop(&self) {
        self.cancel.cancel();
        self.ended().await;
    }
}
