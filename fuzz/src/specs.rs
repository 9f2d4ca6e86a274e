//! What users type: SPECs and filters. Nothing here connects or launches.

use weir_chain::evm::{FilterSpec, Matcher};
use weir_sinks::SinkConfig;
use weir_sources::SourceConfig;

/// With `text` pasted unescaped into the password of a URL that starts so, `show` gives away no part of it.
fn assert_hides_passwords(starts: &[&str], text: &str, show: impl Fn(&str) -> String) {
    // The digits could pass for a port, and the rest for a host or a path.
    const HALVES: [&str; 2] = ["31337", "hunter"];
    if HALVES.iter().any(|half| text.to_lowercase().contains(half)) {
        return;
    }
    for start in starts {
        let spec = format!("{start}://user:{}{text}{}@127.0.0.1/name", HALVES[0], HALVES[1]);
        let shown = show(&spec);
        assert!(!HALVES.iter().any(|half| shown.contains(half)), "{spec} is shown as {shown}");
    }
}

/// All that a user is shown of a source's SPEC, with whether it is taken.
fn shown(spec: &str) -> (String, bool) {
    let config = SourceConfig { specs: vec![spec.into()], ..SourceConfig::default() };
    let refusal = weir_sources::check_specs(&config).err().map(|error| format!("{error:#}"));
    (weir_sources::describe(&config) + refusal.as_deref().unwrap_or_default(), refusal.is_none())
}

pub fn spec(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let starts = ["evm-rpc:http", "firehose:http", "node:http", "bundles:s3", "https"];
    assert_hides_passwords(&starts, text, |spec| shown(spec).0);
    shown(text).1.then_some(())
}

pub fn spec_seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "demo:interval=5ms,seed=1,transfers=3,holders=8,reorgs=5",
        "evm-rpc:wss://me:key@127.0.0.1:1/v2/${PATH}?a=b",
        "firehose:http://127.0.0.1:1?token=a+b&api_key=c&stream=eth&compression=zstd&idle_seconds=5",
        "fire-exec:program --flag='a b' \"${PATH}\"",
        "fire-log:-",
        "bundles:s3://bucket/prefix?endpoint=http://127.0.0.1:1",
    ])
}

pub fn sink(input: &[u8]) -> Option<()> {
    // These options name files, which would be read.
    let names_file = |text: &&str| ["sslrootcert", "sslcert", "sslkey"].iter().any(|option| text.contains(option));
    let text = str::from_utf8(input).ok().filter(|text| !names_file(text))?;
    let shown = |spec: &str| {
        let config = SinkConfig { spec: spec.into(), ..SinkConfig::default() };
        assert!(config.destination().len() <= spec.len() + 1, "it only drops parts");
        let refusal = weir_sinks::check_spec(spec).err().map(|error| format!("{error:#}"));
        (weir_sinks::describe(&config) + refusal.as_deref().unwrap_or_default(), refusal.is_none())
    };
    let starts = ["postgres", "mongodb", "mongodb+srv", "webhook:https", "parquet:s3", "nats", "mysql"];
    assert_hides_passwords(&starts, text, |spec| shown(spec).0);
    shown(text).1.then_some(())
}

pub fn sink_seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "postgres://me:p%40ss@localhost:5432,[::1]/app?sslmode=require&connect_timeout=5",
        "mongodb://me:key@127.0.0.1:1,localhost:2/app?tls=false&replicaSet=a",
        "nats://token@127.0.0.1:1/a.b-c?tls=true",
        "function:https://me:key@127.0.0.1/${PATH}?a=b",
        "parquet:s3://bucket/prefix?endpoint=http://127.0.0.1:1",
        "stdout",
    ])
}

/// A filter has one canonical form, and covers itself.
pub fn filter(input: &[u8]) -> Option<()> {
    let filter = FilterSpec::parse(str::from_utf8(input).ok()?).ok()?;
    assert_eq!(FilterSpec::parse(&filter.to_json()).unwrap(), filter);
    assert!(filter.covers_logs(&filter));
    Matcher::new(&filter);
    Some(())
}

pub fn filter_seeds() -> Vec<Vec<u8>> {
    let (address, topic) = ("aB".repeat(20), "01".repeat(32));
    crate::texts(&[
        &format!(r#"{{"logs":[{{"addresses":["0x{address}"],"topics":[null,["{topic}"],[]]}},{{}}],"changes":true}}"#),
        &format!(r#"{{"transactions":[{{"from":["{address}"],"to":null}}],"calls":[{{"selectors":["a9059cbb"]}}]}}"#),
    ])
}
