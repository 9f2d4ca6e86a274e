//! Seeded histories of forks, finality and crashes, held against a model that applies one record at a time.
//! Also the rules for ownership, which every sink with tables shares.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio_util::sync::CancellationToken;
use weir_sinks::{Context, SinkOptions};
use weir_stream::{Table, TableKind};
use weir_tests::assert_has;
use weir_tests::sinks::{Proxy, Verdict, block_on};

use crate::feed::{Feed, Live, refusal, table};

pub fn tables() -> Vec<Table> {
    vec![
        table("kv", TableKind::Keyed, &["key"], &["key:i64", "value:i64"]),
        table("log", TableKind::Append, &[], &["key:i64", "value:i64"]),
    ]
}

/// The lines `key|value|_cursor` of a table, sorted by key and value.
fn model(blocks: &[Vec<String>], table: &str) -> String {
    let mut rows = BTreeMap::new();
    for (sequence, block) in blocks.iter().filter(|block| !block.is_empty()).enumerate() {
        for record in block.iter().filter_map(|record| record.strip_prefix(table)) {
            let cells: Vec<i64> = record[1..].split('|').map(|cell| cell.parse().unwrap()).collect();
            let line = format!("{}|{sequence}", &record[1..]);
            match &record[..1] {
                "+" => rows.insert((cells[0], cells[1]), line),
                "=" => rows.insert((cells[0], 0), line),
                _ => rows.remove(&(cells[0], 0)),
            };
        }
    }
    rows.into_values().collect::<Vec<_>>().join("\n")
}

/// `spec` reaches its server through `proxy`, and `read` gives a table in the form of [`model`].
/// A crash comes at one of the first `most_writes` packets for which `is_write` holds.
pub fn run(
    spec: &str,
    proxy: &Proxy,
    (is_write, most_writes): (fn(&[u8]) -> bool, u32),
    read: impl Fn(&str) -> String,
) {
    let mut random = StdRng::seed_from_u64(7);
    let mut feed = Feed::new(tables());
    let cx = feed.sink(spec);
    let (mut blocks, mut finalized, mut value, mut crashes) = (Vec::<Vec<String>>::new(), 0, 0, 0);
    for round in 0..90 {
        if random.random_bool(0.6) {
            blocks.truncate(random.random_range(finalized..=blocks.len()));
            feed.fork(blocks.len() as u64);
        }
        for _ in 0..random.random_range(1..5) {
            let records = (0..random.random_range(0..7)).map(|_| {
                let key = random.random_range(0..6);
                value += 1;
                [format!("kv={key}|{value}"), format!("kv-{key}"), format!("log+{key}|{value}")]
                    [[0, 0, 0, 1, 2][random.random_range(0..5)]]
                .clone()
            });
            blocks.push(records.collect());
            feed.block(&blocks[blocks.len() - 1]);
        }
        if random.random_bool(0.3) {
            finalized = random.random_range(finalized..=blocks.len());
            feed.finalize(finalized as u64);
        }
        if round % 3 == 2 {
            proxy.rule(|_| Verdict::Pass);
            feed.drain(&cx);
            for table in ["kv", "log"] {
                assert_eq!(read(table), model(&blocks, table), "`{table}` after round {round}");
            }
            continue;
        }
        let (mut left, crash) = (random.random_range(1..=most_writes), CancellationToken::new());
        let crashed = crash.clone();
        proxy.rule(move |bytes| match is_write(bytes) {
            _ if crash.is_cancelled() => Verdict::Answer(b""),
            true if left == 0 => {
                crash.cancel();
                Verdict::Answer(b"")
            }
            counts => {
                left -= u32::from(counts);
                Verdict::Pass
            }
        });
        let run = weir_sinks::run(Context { stop_block: Some(feed.head()), ..cx.clone() });
        match block_on(crashed.run_until_cancelled(run)) {
            Some(ended) => ended.unwrap(),
            None => crashes += 1,
        }
    }
    assert!(crashes >= 20, "only {crashes} runs were cut short");
}

/// `count` says how many rows the table `log` has.
pub fn ownership(spec: &str, count: impl Fn() -> usize) {
    let options = |take_over| SinkOptions {
        take_over,
        flush_seconds: spec.starts_with("parquet:").then_some(0),
        ..SinkOptions::default()
    };
    let mut feed = Feed::new(tables());
    let add = |feed: &mut Feed| {
        feed.block(&[format!("log+1|{}", feed.head())]);
        feed.finalize(feed.head());
    };
    add(&mut feed);
    let first = feed.sink_with(spec, options(false));
    block_on(weir_sinks::check(&first)).unwrap();
    feed.drain(&first);

    let second = Context { name: "second".into(), ..feed.sink_with(spec, options(false)) };
    assert_has(&refusal(&second), &["already has a writer, the sink `out`", "--take-over"]);
    assert_has(&feed.halts(&second), &["already has a writer"]);
    assert!(block_on(weir_sinks::reset(&second)).is_err());
    block_on(weir_sinks::release(&second)).unwrap();
    assert_has(&refusal(&second), &["already has a writer"]);
    assert_eq!(count(), 1);

    // Released, the data stays. Another stream is refused, and the same one continues.
    block_on(weir_sinks::release(&first)).unwrap();
    let mut other = Feed::new(tables());
    other.block(&["log+9|9"]);
    other.finalize(1);
    assert_has(&refusal(&other.sink(spec)), &["not from stream `feed`", "help:"]);
    let reshaped = Feed::new(vec![table("log", TableKind::Append, &[], &["text:text"])]);
    assert_has(&refusal(&reshaped.sink(spec)), &["another stream", "help:"]);
    add(&mut feed);
    let running = Live::start(&second);
    running.wait_for_block(2);
    assert_eq!(count(), 2);

    // A writer that was taken over in mid-run writes no more.
    let third = feed.sink_with(spec, options(true));
    feed.drain(&third);
    add(&mut feed);
    assert_has(&format!("{:#}", running.join().unwrap_err()), &["writer"]);
    assert_eq!(count(), 2);
    feed.drain(&third);
    assert_eq!(count(), 3);

    // A cut below final data empties nothing unasked.
    feed.fork(1);
    add(&mut feed);
    assert_has(&feed.halts(&third), &["from sequence 1", "weir sink reset out"]);
    assert_eq!(count(), 3);
    block_on(weir_sinks::reset(&third)).unwrap();
    assert_eq!(count(), 0);
    feed.drain(&third);
    assert_eq!(count(), 2);

    // After a replay that changed the tables, a reset lets the sink make them anew.
    let mut replayed = reshaped;
    replayed.block(&["log+new"]);
    replayed.finalize(1);
    let third = Context { stream: replayed.writer.stream().clone(), ..third };
    assert_has(&replayed.halts(&third), &["weir sink reset out"]);
    block_on(weir_sinks::reset(&third)).unwrap();
    replayed.drain(&third);
    assert_eq!(count(), 1);
}
