//! Backing up and verifying a node while it runs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Node, blocking};

impl Node {
    pub(super) async fn back_up(&self, folder: PathBuf) -> Result<Value> {
        // A rewind or a removal would change bundles that the snapshot counts on.
        let _alone = self.changing.lock().await;
        let (store, context) = (self.store.clone(), format!("cannot back up to {}", folder.display()));
        blocking(move || crate::backup::write(&store, &folder)).await.context(context)
    }

    /// Checks the streams with these names, or all if there is none.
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
        Ok(reports.into())
    }
}
