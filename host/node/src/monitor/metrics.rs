//! Prometheus metrics. They are read off the node's status at each scrape, so they cost nothing in between.

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::Value;

use crate::graph::{Node, report};

type Labels = Vec<(&'static str, String)>;

const STATES: [&str; 6] = ["starting", "running", "retrying", "halted", "paused", "done"];
const MAX_CAUSE_BYTES: usize = 200;

/// What one listener counts.
#[derive(Clone, Default)]
pub struct Traffic {
    pub connections: Gauge,
    pub turned_away: Counter,
    pub requests: Counter,
    pub denied: Counter,
}

/// Things of one kind, each with its labels and its report.
type Subjects<'a> = Vec<(Labels, &'a Value)>;

struct Scrape(Registry);

impl Scrape {
    fn gauge(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

/// The number at `pointer`, for each subject that has one.
fn field(subjects: &Subjects<'_>, pointer: &str) -> Vec<(Labels, u64)> {
    let number = |value: &Value| value.as_u64().or(value.as_bool().map(u64::from));
    subjects.iter().filter_map(|(labels, report)| Some((labels.clone(), number(report.pointer(pointer)?)?))).collect()
}

fn label(name: &'static str, value: &Value) -> (&'static str, String) {
    (name, value.as_str().unwrap_or_default().into())
}

fn with(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, value.into())]).collect()
}

pub fn metrics(node: &Node) -> Result<String> {
    let mut scrape = Scrape(Registry::with_prefix("weir"));
    of_node(&mut scrape, node);
    of_parts(&mut scrape, &node.watched_parts()?);
    of_streams(&mut scrape, &node.store.streams().iter().map(report::stream).collect::<Vec<_>>());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &scrape.0)?;
    Ok(text)
}

pub fn resident_bytes() -> Option<u64> {
    let pages = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse::<u64>().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

fn of_node(scrape: &mut Scrape, node: &Node) {
    let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
    scrape.gauge("build", "Always 1, with the version as a label", [(version, 1)]);
    for (name, help, value) in [
        ("ready", "Whether /readyz passes", Some(node.problems().is_empty().into())),
        ("store_failed", "Whether the store refuses writes", Some(node.store.failure().is_some().into())),
        ("store_bytes", "Disk that the store uses, without the archive", node.store.disk_bytes().ok()),
        ("disk_free_bytes", "Room left on the data folder's disk", node.free_bytes()),
        ("resident_memory_bytes", "Memory that the process holds", resident_bytes()),
    ] {
        if let Some(value) = value {
            let gauge: Gauge = Gauge::default();
            gauge.set(value as i64);
            scrape.0.register(name, help, gauge);
        }
    }
    let each = |read: fn(&Traffic) -> u64| {
        [("grpc", &node.monitor.grpc), ("http", &node.monitor.http)]
            .map(|(name, traffic)| (vec![("listener", name.to_owned())], read(traffic)))
    };
    scrape.gauge("connections", "Open connections", each(|it| it.connections.get() as u64));
    scrape.counter("connections_refused", "Connections past --max-connections", each(|it| it.turned_away.get()));
    scrape.counter("requests", "Requests received", each(|it| it.requests.get()));
    scrape.counter("requests_denied", "Requests refused for their token or origin", each(|it| it.denied.get()));
}

fn of_parts(scrape: &mut Scrape, reports: &[Value]) {
    let parts: Subjects<'_> =
        reports.iter().map(|part| (vec![label("kind", &part["kind"]), label("name", &part["name"])], part)).collect();
    let states = parts.iter().flat_map(|(labels, part)| {
        STATES.map(|state| (with(labels, "state", state), u64::from(part["state"] == state)))
    });
    scrape.gauge("part_state", "1 for the state that a part is in", states);
    let errors = parts.iter().filter_map(|(labels, part)| {
        let cause = part["error"].as_str()?.lines().next()?;
        Some((with(labels, "cause", &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]), 1))
    });
    scrape.gauge("part_error", "1 while a part is halted or retrying, with the cause as a label", errors);
    for (name, help, pointer) in [
        ("part_stalled", "Whether a part has work, and has not moved for --stall-after", "/stalled"),
        ("part_block", "The block through which a part is done", "/block"),
        ("part_messages", "Messages that a source has written, or that a reader is past", "/messages"),
        ("part_lag_blocks", "Blocks between a part and what it reads", "/lag_blocks"),
        ("part_lag_messages", "Messages that a reader has yet to read", "/lag_messages"),
        ("source_upstream_block", "The newest block known upstream", "/upstream_head"),
        ("source_archived_block", "The last block in the archive", "/archive/block"),
        ("plugin_version", "The version that is running", "/version"),
        ("plugin_steps", "Steps that stand", "/steps"),
        ("plugin_replay_block", "The block that a replay has reached", "/replay/block"),
    ] {
        scrape.gauge(name, help, field(&parts, pointer));
    }
    let archives = parts.iter().filter(|(_, part)| part["archive"].is_object());
    let failing = archives.map(|(labels, part)| (labels.clone(), part["archive"]["error"].is_string().into()));
    scrape.gauge("source_archive_failing", "Whether blocks cannot be archived", failing);
    scrape.counter("part_records", "Records written, undone ones included", field(&parts, "/records"));
    scrape.counter("sink_retries", "Faults that a sink has retried", field(&parts, "/retries"));

    let mut endpoints = Subjects::new();
    for (labels, part) in &parts {
        for (index, endpoint) in part["endpoints"].as_array().into_iter().flatten().enumerate() {
            endpoints.push((with(labels, "endpoint", &index.to_string()), endpoint));
        }
    }
    for (name, help) in [
        ("calls", "JSON-RPC calls made"),
        ("requests", "HTTP requests made"),
        ("errors", "Requests that failed"),
        ("bytes", "Bytes received"),
    ] {
        scrape.counter(&format!("rpc_{name}"), help, field(&endpoints, &format!("/{name}")));
    }
}

fn of_streams(scrape: &mut Scrape, reports: &[Value]) {
    let streams: Subjects<'_> = reports.iter().map(|stream| (vec![label("stream", &stream["name"])], stream)).collect();
    for (name, help, pointer) in [
        ("stream_first_sequence", "The oldest message that is kept", "/first"),
        ("stream_head_sequence", "The newest message", "/head"),
        ("stream_final_sequence", "The newest final message", "/final/sequence"),
        ("stream_block", "The block through which a stream is complete", "/progress/block/number"),
        ("stream_final_block", "The block through which a stream is final", "/final/block/number"),
    ] {
        scrape.gauge(name, help, field(&streams, pointer));
    }
    scrape.counter("stream_invalidations", "Reorgs, rewinds and replays that cut a stream", field(&streams, "/epoch"));
}
