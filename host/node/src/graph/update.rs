//! Changing the settings of a source or a sink, which goes on from where it was.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use weir_runtime::Record;
use weir_sinks::SinkConfig;
use weir_sources::{Detail, SourceConfig, StartBlock};

use super::{Entry, Node, SinkRecord, SourceRecord, wiring};
use crate::command::Kind;
use crate::push::is_push;

/// `wanted` as it would be stored in place of `stored`, or why that would make another stream.
pub fn settle_source(stored: &SourceConfig, mut wanted: SourceConfig) -> Result<SourceConfig> {
    let is_logs = |config: &SourceConfig| config.options.detail == Some(Detail::Logs);
    // A start that depends on the head was fixed when the source was added.
    let has_moved =
        matches!(wanted.options.from, Some(StartBlock::Number(_)) if wanted.options.from != stored.options.from);
    for (what, has_changed) in [
        ("kind", (is_push(stored) || is_push(&wanted)) && *stored != wanted),
        ("first block", has_moved),
        ("detail", is_logs(stored) != is_logs(&wanted)),
    ] {
        if has_changed {
            bail!(
                "its {what} cannot change, as its stream depends on that\nhelp: give it another name, or remove it first"
            );
        }
    }
    wanted.options.from = stored.options.from;
    Ok(wanted)
}

impl Node {
    pub(super) async fn update_source(&self, name: &str, config: SourceConfig) -> Result<Value> {
        let _alone = self.changing.lock().await;
        let mut record = SourceRecord::get(&self.store, name)?;
        let config = settle_source(&record.config, config)?;
        // Checking a `fire-exec` source starts its program, which the running one would be in the way of.
        self.stop_source(name).await;
        let update = async {
            weir_sources::check_queue(&config, self.archives.place()).await?;
            let (_, new) =
                weir_sources::prepare(config.clone(), Some(&weir_sources::folder(&self.store, name))).await?;
            let old = self.store.stream(name)?.status().schema.clone();
            let (was, is) = (old.coverage.clone().unwrap_or_default(), new.coverage.unwrap_or_default());
            for (what, was, is) in [
                ("block type", &old.payload_type, &new.payload_type),
                ("chain", &was.chain_id, &is.chain_id),
                ("detail", &was.detail, &is.detail),
            ] {
                ensure!(
                    was == is || was.is_empty() || is.is_empty(),
                    "its {what} would change from {was} to {is}\nhelp: add it as another source"
                );
            }
            let updated = SourceRecord { config, ..record.clone() };
            updated.commit(self.store.begin()).await.map(|()| updated)
        };
        let outcome = update.await.map(|updated| record = updated);
        if !record.paused {
            self.start_source(record.clone());
        }
        outcome.with_context(|| format!("cannot change source `{name}`"))?;
        self.restart_callers(name).await?;
        Ok(self.report_source(&record))
    }

    /// Has the plugins that call contracts through a source use the endpoints that it has now.
    async fn restart_callers(&self, source: &str) -> Result<()> {
        for (kind, name) in wiring::readers(&self.store, source, true)? {
            let calls = |record: &Record| record.versions.iter().any(|version| version.settings.allow_eth_call);
            if kind == Kind::Plugin && calls(&self.plugin_record(&name)?) {
                self.plugin(&name)?.stop().await;
                self.start_plugin(self.plugin_record(&name)?, false)?;
            }
        }
        Ok(())
    }

    /// The sink keeps its identity, so that a webhook at a new URL is sent nothing twice.
    pub(super) async fn update_sink(&self, name: &str, config: SinkConfig) -> Result<Value> {
        let _alone = self.changing.lock().await;
        let mut record = SinkRecord::get(&self.store, name)?;
        let updated = SinkRecord { config, ..record.clone() };
        self.stop_sink(name).await;
        let update = async {
            weir_sinks::check(&self.sink_context(&updated)?).await?;
            updated.commit(self.store.begin()).await
        };
        let outcome = update.await.map(|()| record = updated);
        if !record.paused {
            self.start_sink(record.clone(), None, false)?;
        }
        outcome.with_context(|| format!("cannot change sink `{name}`"))?;
        Ok(self.report_sink(&record))
    }
}
