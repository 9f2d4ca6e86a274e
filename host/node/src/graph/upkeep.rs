//! Looking after the store of a running node: its journals, backups and checks.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Node, blocking};

const TICK: Duration = Duration::from_secs(1);
const TRIM_TIME: Duration = Duration::from_secs(30);
/// A full journal is kept for about this long, since each one slows the next start.
const JOURNAL_TIME: Duration = Duration::from_secs(30);
/// With more than this, fjall's own limit has failed to free them.
const MAX_JOURNALS: usize = 5;

impl Node {
    /// Gives back free memory, keeps the journals few, and notices a failure of the store's own threads, until the node stops.
    pub(super) fn start_upkeep(&self) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async {
            loop {
                tokio::time::sleep(TRIM_TIME).await;
                let _ = tokio::task::spawn_blocking(crate::allocator::trim).await;
            }
        }));
        let store = self.store.clone();
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            let mut flushed: Option<Instant> = None;
            while store.failure().is_none() {
                let (store, is_due) = (store.clone(), flushed.is_none_or(|time| time.elapsed() > JOURNAL_TIME));
                let round = blocking(move || {
                    store.look_after();
                    let is_needed = store.journal_count() > if is_due { 1 } else { MAX_JOURNALS };
                    Ok(is_needed.then(|| store.flush_all()).transpose()?)
                });
                match round.await {
                    Ok(None) if flushed.is_some() => {}
                    Ok(_) => flushed = Some(Instant::now()),
                    Err(error) => tracing::warn!("cannot flush the store: {error:#}"),
                }
                tokio::time::sleep(TICK).await;
            }
        }));
    }

    pub(super) async fn back_up(&self, folder: PathBuf) -> Result<Value> {
        // A rewind or a removal would change bundles that the snapshot counts on.
        let _alone = self.changing.lock().await;
        let (store, context) = (self.store.clone(), format!("cannot back up to {}", folder.display()));
        blocking(move || crate::backup::write(&store, &folder)).await.context(context)
    }

    /// Checks the streams with these names, or if there is none, all of them and the rest of the store.
    pub(super) async fn verify(&self, names: &[String]) -> Result<Value> {
        let named = names.iter().map(|name| self.store.stream(name)).collect::<Result<Vec<_>, _>>()?;
        let streams = if named.is_empty() { self.store.streams() } else { named };
        let mut reports = Vec::new();
        for stream in streams {
            let (name, status) = (stream.name().to_owned(), stream.status());
            let (result, checked, error) = match blocking(move || Ok(stream.verify())).await? {
                Ok(checked) => ("ok", Some(checked), None),
                Err(weir_stream::Error::Removed(_)) => continue,
                Err(error) => ("failed", None, Some(error.to_string())),
            };
            let archived = status.first_stored - status.first;
            reports.push(
                json!({"name": name, "checked": checked, "archived": archived, "result": result, "error": error}),
            );
        }
        let store = self.store.clone();
        if names.is_empty() {
            let error = blocking(move || Ok(store.verify())).await?.err().map(|error| error.to_string());
            let result = if error.is_none() { "ok" } else { "failed" };
            reports
                .push(json!({"name": "(state)", "checked": null, "archived": null, "result": result, "error": error}));
        }
        Ok(reports.into())
    }
}
