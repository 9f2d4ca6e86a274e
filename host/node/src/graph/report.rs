//! What `weir status` and the lists show.

use anyhow::Result;
use serde_json::{Value, json};
use weir_runtime::Record;
use weir_stream::json::describe_mark;
use weir_stream::{Activity, Phase, Stream};

use super::{Entry, Node, SinkRecord, SourceRecord};
use crate::command::Kind;

/// Adds the fields of `more` to `report`.
pub fn merge(report: &mut Value, more: Value) {
    if let (Value::Object(report), Value::Object(more)) = (report, more) {
        report.extend(more);
    }
}

pub fn stream(stream: &Stream) -> Value {
    let status = stream.status();
    let mut finality = json!({"sequence": status.finality.position.checked_sub(1)});
    merge(&mut finality, describe_mark(&status.finality.mark));
    json!({
        "name": stream.name(),
        "id": const_hex::encode(status.id),
        "payload_type": status.schema.payload_type,
        "epoch": status.epoch,
        "first": status.first,
        "head": status.length.checked_sub(1),
        "digest": status.digest.to_string(),
        "progress": describe_mark(&status.progress),
        "final": finality,
    })
}

/// A part's own fields, followed by those that it reports while it runs.
fn part(name: &str, activity: Option<Activity>, paused: bool, own: Value) -> Value {
    let state = match &activity {
        Some(activity) => json!(activity.report().state),
        None if paused => json!(Phase::Paused),
        None => json!("stopped"),
    };
    let running = activity.unwrap_or_default().report();
    let mut report = json!({"name": name, "state": state, "error": running.error, "block": running.block, "position": running.position});
    merge(&mut report, own);
    merge(&mut report, json!({"upstream_head": running.upstream_head}));
    merge(&mut report, running.detail.into());
    report
}

impl Node {
    pub(super) fn status(&self) -> Result<Value> {
        let mut status = json!({"version": env!("CARGO_PKG_VERSION"), "data_dir": std::path::absolute(self.store.path())?.to_string_lossy()});
        merge(&mut status, self.addresses.get().cloned().unwrap_or_default());
        let parts = json!({
            "store_error": self.store.failure(),
            "sources": self.list(Kind::Source)?,
            "plugins": self.list(Kind::Plugin)?,
            "sinks": self.list(Kind::Sink)?,
        });
        merge(&mut status, parts);
        Ok(status)
    }

    pub fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        Ok(match kind {
            Kind::Source => SourceRecord::all(&self.store)?.iter().map(|record| self.report_source(record)).collect(),
            Kind::Plugin => Record::all(&self.store)?.iter().map(|record| self.report_plugin(record)).collect(),
            Kind::Sink => SinkRecord::all(&self.store)?.iter().map(|record| self.report_sink(record)).collect(),
        })
    }

    /// How far the streams of a source have all come.
    pub fn source_block(&self, name: &str) -> Option<u64> {
        let streams = self.streams_of(name);
        // At `logs` detail the stream under the source's own name holds nothing.
        let filled = streams.iter().filter(|stream| streams.len() == 1 || stream.name() != name);
        filled.map(|stream| stream.status().progress.number()).min().flatten()
    }

    pub(super) fn report_source(&self, record: &SourceRecord) -> Value {
        let activity = self.sources.lock().get(&record.name).map(|task| task.activity.clone());
        let spec =
            if crate::push::is_push(&record.config) { "push".into() } else { weir_sources::describe(&record.config) };
        let head = self.store.stream(&record.name).ok().and_then(|stream| stream.status().length.checked_sub(1));
        let archive = self.archives.reports().into_iter().find(|(stream, _)| *stream == record.name);
        let archive = archive.map(|(_, report)| json!({"block": report.block, "error": report.error}));
        part(
            &record.name,
            activity,
            record.paused,
            json!({"spec": spec, "block": self.source_block(&record.name), "head": head, "archive": archive}),
        )
    }

    pub(super) fn report_plugin(&self, record: &Record) -> Value {
        let activity = self.plugins.lock().get(&record.name).map(|handle| handle.activity().clone());
        let status = self.store.stream(&record.name).ok().map(|stream| stream.status());
        let (block, head) =
            status.map_or((None, None), |status| (status.progress.number(), status.length.checked_sub(1)));
        let mut report = part(
            &record.name,
            activity,
            record.paused,
            json!({"inputs": record.live.inputs, "block": block, "head": head}),
        );
        if let (Some(replay), Ok(shadow)) =
            (report.get_mut("replay"), self.store.stream(&Record::shadow_of(&record.name)))
        {
            let shadow = shadow.status();
            merge(
                replay,
                json!({"first_block": shadow.schema.first_block(), "block": shadow.progress.number(), "head": shadow.length.checked_sub(1)}),
            );
        }
        self.crews.report(&record.name, &mut report);
        report
    }

    pub(super) fn report_sink(&self, record: &SinkRecord) -> Value {
        let activity = self.sinks.lock().get(&record.name).map(|task| task.activity.clone());
        part(
            &record.name,
            activity,
            record.paused,
            json!({"input": record.input, "spec": weir_sinks::describe(&record.config)}),
        )
    }
}
