//! Cursors, bounds and finality, on a real store.

use std::sync::{Arc, Barrier};

use bytes::Bytes;
use tempfile::TempDir;
use weir_stream::{
    Archive, Digest, Error, EventKind, Filter, Mark, Message, Options, Order, Parts, Schema, Start, Store,
    Subscription, Writer,
};

/// A stream whose blocks are named like `11a`. Block 10 has sequence 0.
struct Chain {
    writer: Writer,
    folder: TempDir,
}

fn mark(name: &str) -> Mark {
    let number: u64 = name.trim_end_matches(char::is_alphabetic).parse().unwrap();
    Mark::of_block(number, name.to_owned(), number as i64)
}

impl Chain {
    fn new(seed: &str, blocks: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let seed = Digest::of([seed.as_bytes()]).to_bytes();
        let schema =
            Schema { payload_type: "test.Block".into(), order: Order::Block.into(), seed, ..Schema::default() };
        let mut chain = Self { writer: Store::open(folder.path()).unwrap().create("chain", schema).unwrap(), folder };
        chain.add(blocks);
        chain
    }

    /// Adds blocks, after undoing any at their heights.
    fn add(&mut self, blocks: &str) {
        for name in blocks.split_whitespace() {
            let sequence = mark(name).number().unwrap() - 10;
            if sequence < self.writer.status().length {
                self.writer.cut(sequence, &self.writer.message(sequence - 1, Parts::View).unwrap().mark).unwrap();
            }
            self.writer.append(mark(name), Bytes::from(name.to_owned()), Bytes::from("view")).unwrap();
        }
        self.writer.commit().unwrap();
    }

    fn finalize(&mut self, name: &str) {
        self.writer.finalize(mark(name).number().unwrap() - 9, &mark(name)).unwrap();
        self.writer.commit().unwrap();
    }

    fn subscribe(&self, options: Options) -> Subscription {
        self.writer.stream().subscribe(options).unwrap()
    }

    fn resume(&self, cursor: &str) -> Result<String, Error> {
        let mut reader =
            self.writer.stream().subscribe(Options { start: Start::Cursor(cursor.parse()?), ..Options::default() })?;
        Ok(words(reader.poll()?.events.into_iter().map(|event| event.kind)))
    }

    fn cursor_at_head(&self) -> String {
        let mut reader = self.subscribe(Options::default());
        read(&mut reader);
        reader.cursor().to_string()
    }
}

/// Data and invalidations, as `11a` and `undo:1`.
fn words(events: impl Iterator<Item = EventKind>) -> String {
    let word = |kind| match kind {
        EventKind::Data { message, .. } => Some(String::from_utf8(message.payload.into()).unwrap()),
        EventKind::Invalidate(cut) => Some(format!("undo:{}", cut.sequence)),
        _ => None,
    };
    events.filter_map(word).collect::<Vec<_>>().join(" ")
}

fn read(reader: &mut Subscription) -> String {
    words(
        std::iter::from_fn(|| reader.is_ready().then(|| reader.poll().unwrap().events))
            .flatten()
            .map(|event| event.kind),
    )
}

#[test]
fn c1_a_client_that_left_on_an_orphan_is_undone_first_even_after_finality() {
    let mut chain = Chain::new("", "10a 11a 12a");
    let cursor = chain.cursor_at_head();
    chain.add("11b 12b 13b");
    chain.finalize("13b");
    assert_eq!(chain.resume(&cursor).unwrap(), "undo:1 11b 12b 13b");
}

#[test]
fn c1_resuming_from_any_event_converges() {
    let mut chain = Chain::new("", "10a");
    let mut reader = chain.subscribe(Options::default());
    let (mut held, mut saved) = (Vec::new(), Vec::new());
    let apply = |held: &mut Vec<String>, words: String| {
        for word in words.split_whitespace() {
            match word.strip_prefix("undo:") {
                Some(sequence) => held.truncate(sequence.parse().unwrap()),
                None => held.push(word.into()),
            }
        }
    };
    for blocks in ["11a 12a", "11b", "12b 13b", "13c 14c", "12d 13d"] {
        chain.add(blocks);
        for event in reader.poll().unwrap().events {
            apply(&mut held, words([event.kind].into_iter()));
            saved.push((event.cursor.to_string(), held.clone()));
        }
    }
    for (cursor, mut held) in saved {
        apply(&mut held, chain.resume(&cursor).unwrap());
        assert_eq!(held, ["10a", "11b", "12d", "13d"]);
    }
}

#[test]
fn c2_each_bad_cursor_has_its_own_error() {
    let mut chain = Chain::new("", "10a 11a");
    let early = chain.cursor_at_head();
    for garbled in ["", "not a cursor", &early[1..], &early.replacen('A', "B", 1)] {
        assert!(matches!(chain.resume(garbled), Err(Error::CursorGarbled)), "{garbled}");
    }
    assert!(matches!(chain.resume(&Chain::new("other", "10a").cursor_at_head()), Err(Error::CursorForeign(_))));

    let mut rebuilt = Chain::new("", "10a 11x");
    rebuilt.finalize("11x");
    chain.finalize("11a");
    assert!(matches!(chain.resume(&rebuilt.cursor_at_head()), Err(Error::CursorDiverged(_))));

    let ahead = weir_stream::Cursor { position: 7, ..early.parse().unwrap() };
    assert!(matches!(chain.resume(&ahead.to_string()), Err(Error::CursorAhead { length: 2, .. })));

    chain.add("12a 13a 14a");
    let late = chain.cursor_at_head();
    chain.finalize("13a");
    chain.writer.prune(u64::MAX).unwrap();
    chain.writer.commit().unwrap();
    assert!(matches!(chain.resume(&early), Err(Error::Pruned { wanted: 2, oldest: 4, .. })));
    assert_eq!(chain.resume(&late).unwrap(), "");
}

#[test]
fn a_cursor_moves_to_a_replica_on_any_fork_and_waits_for_one_that_is_behind() {
    let mut first = Chain::new("", "10a 11a 12a");
    first.finalize("11a");
    let cursor = first.cursor_at_head();
    assert_eq!(Chain::new("", "10a 11a 12a 13a").resume(&cursor).unwrap(), "13a");
    assert_eq!(Chain::new("", "10a 11a 12b 13b").resume(&cursor).unwrap(), "undo:2 12b 13b");

    let mut behind = Chain::new("", "10a");
    let mut reader = behind.subscribe(Options { start: Start::Cursor(cursor.parse().unwrap()), ..Options::default() });
    assert_eq!(read(&mut reader), "");
    behind.add("11a 12a 13a");
    assert_eq!(read(&mut reader), "13a");
}

#[test]
fn a_cursor_waits_for_a_replica_that_is_still_on_a_fork_below_its_final_block() {
    let mut dense = Chain::new("", "10a 11a 12a");
    dense.finalize("12a");
    // This one is final through block 12 with no message after block 10.
    let mut sparse = Chain::new("", "10a");
    sparse.writer.advance(&mark("12a"));
    sparse.finalize("12a");
    for (first, canonical) in [(dense, "11a 12a"), (sparse, "")] {
        let mut replica = Chain::new("", "10a 11x 12x");
        let start = Start::Cursor(first.cursor_at_head().parse().unwrap());
        let mut reader = replica.subscribe(Options { start, ..Options::default() });
        assert_eq!(read(&mut reader), "");
        replica.writer.cut(1, &mark("10a")).unwrap();
        replica.add(canonical);
        replica.writer.advance(&mark("12a"));
        replica.finalize("12a");
        replica.add("13a");
        assert_eq!(read(&mut reader), "13a");
    }
}

#[tokio::test]
async fn c3_a_fork_at_any_point_between_history_and_live_leaves_no_gap_or_stall() {
    for read_first in 0..=4 {
        let mut chain = Chain::new("", "10a 11a 12a 13a");
        let mut reader = chain.subscribe(Options { batch_bytes: 1, stop_block: Some(14), ..Options::default() });
        let mut events = Vec::new();
        for _ in 0..read_first {
            events.extend(reader.poll().unwrap().events);
        }
        let forking = std::thread::spawn(move || {
            chain.add("12b 13b 14b");
            chain
        });
        while let Some(batch) = reader.next().await.unwrap() {
            events.extend(batch.events);
        }
        forking.join().unwrap();
        let seen = words(events.into_iter().map(|event| event.kind));
        let right = ["10a 11a 12b 13b 14b", "10a 11a 12a undo:2 12b 13b 14b", "10a 11a 12a 13a undo:2 12b 13b 14b"];
        assert!(right.contains(&&seen[..]), "{seen}");
    }
}

struct Nothing;

impl Filter for Nothing {
    fn parts(&self) -> Parts {
        Parts::View
    }

    fn apply(&self, _: &mut Message) -> anyhow::Result<bool> {
        Ok(false)
    }
}

#[test]
fn c6_heartbeats_advance_a_reader_whose_filter_matches_nothing() {
    let mut chain = Chain::new("", &(10..5000).map(|number| format!("{number}a ")).collect::<String>());
    // As a stream of logs does, for a range with no match.
    chain.writer.advance(&mark("1000000a"));
    chain.writer.commit().unwrap();
    let mut reader = chain.subscribe(Options {
        filter: Some(std::sync::Arc::new(Nothing)),
        batch_bytes: 100_000,
        ..Options::default()
    });
    let mut progress = Vec::new();
    while reader.is_ready() {
        for event in reader.poll().unwrap().events {
            if let EventKind::Heartbeat(mark) = event.kind {
                progress.push((mark.number().unwrap(), event.cursor.position));
            }
        }
    }
    assert!(progress.len() > 2 && progress.is_sorted(), "{progress:?}");
    assert_eq!(progress.last(), Some(&(1_000_000, 4990)));
}

#[test]
fn c6_a_final_only_reader_sees_no_orphan_and_no_undo() {
    let mut chain = Chain::new("", "10a 11a 12a");
    chain.finalize("10a");
    let mut reader = chain.subscribe(Options { final_only: true, ..Options::default() });
    assert_eq!(read(&mut reader), "10a");
    chain.add("11b 12b 13b");
    chain.finalize("12b");
    assert_eq!(read(&mut reader), "11b 12b");

    assert!(matches!(chain.writer.cut(2, &mark("11b")), Err(Error::BelowFinal(_))));
    chain.writer.rewind(2, &mark("11b")).unwrap();
    chain.writer.commit().unwrap();
    assert!(matches!(reader.poll(), Err(Error::FinalityRevoked { sequence: 2, .. })));
}

#[test]
fn c7_a_future_start_waits_and_bounds_are_exact() {
    let mut chain = Chain::new("", "10a 11a");
    let by_block = |from, stop| Options { from_block: Some(from), stop_block: Some(stop), ..Options::default() };
    let by_sequence = Options { start: Start::Sequence(3), stop_sequence: Some(3), ..Options::default() };
    let mut readers = [by_block(13, 14), by_block(13, 13), by_sequence].map(|options| chain.subscribe(options));
    assert!(readers.iter_mut().all(|reader| read(reader).is_empty() && !reader.is_done()));
    chain.add("12a 13a 14a 15a");
    assert_eq!(readers.each_mut().map(read), ["13a 14a", "13a", "13a"]);
    assert!(readers.iter().all(Subscription::is_done));
    assert_eq!(read(&mut chain.subscribe(by_block(11, 11))), "11a");
}

#[test]
fn a_reorg_that_removes_no_message_still_lowers_progress() {
    let mut chain = Chain::new("", "10a");
    chain.writer.advance(&mark("15a"));
    chain.writer.commit().unwrap();
    let cursor = chain.cursor_at_head();
    chain.writer.cut(1, &mark("12a")).unwrap();
    chain.writer.commit().unwrap();
    assert_eq!(chain.resume(&cursor).unwrap(), "undo:1");
}

#[test]
fn nothing_is_visible_before_its_commit_or_after_a_failed_one() {
    let mut chain = Chain::new("", "10a");
    let stream = chain.writer.stream().clone();
    chain.writer.append(mark("11a"), Bytes::new(), Bytes::new()).unwrap();
    assert_eq!(stream.status().length, 1);
    stream.store().cut_power_after(0);
    assert!(matches!(chain.writer.commit(), Err(Error::Storage(_))));
    assert_eq!(stream.status().length, 1);
    drop((stream, chain.writer));
    assert_eq!(Store::open(chain.folder.path()).unwrap().stream("chain").unwrap().status().length, 1);
}

#[test]
fn a_folder_of_another_format_is_refused_untouched() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("FORMAT"), "weir-99\n").unwrap();
    assert!(matches!(Store::open(folder.path()), Err(Error::Format { .. })));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn messages_written_ahead_of_a_commit_that_failed_are_never_served() {
    let Chain { mut writer, folder } = Chain::new("seed", "10a");
    let fill = |writer: &mut Writer, branch: char, size: usize| {
        for number in 11..60 {
            let body = Bytes::from(vec![branch as u8; size]);
            writer.append(mark(&format!("{number}{branch}")), body.clone(), body).unwrap();
        }
        writer.commit()
    };
    writer.stream().store().cut_power_after(0);
    assert!(fill(&mut writer, 'a', 100 << 10).is_err());
    drop(writer);

    // These fall into other chunks, whose keys do not replace the ones left behind.
    let stream = Store::open(folder.path()).unwrap().stream("chain").unwrap();
    assert_eq!(stream.status().length, 1);
    fill(&mut stream.writer().unwrap(), 'b', 50 << 10).unwrap();
    for sequence in 1..50 {
        let message = stream.message(sequence, Parts::All).unwrap().unwrap();
        assert_eq!((message.payload[0], message.view[0]), (b'b', b'b'), "message {sequence}");
    }
}

/// Each read meets the test twice: when it has begun, and when it may end.
struct SlowArchive(Vec<Message>, Barrier);

impl Archive for SlowArchive {
    fn read(&self, from: u64, _: Parts, _: Option<&dyn Filter>) -> anyhow::Result<Vec<Message>> {
        self.1.wait();
        self.1.wait();
        Ok(self.0[from as usize..].into())
    }
}

#[test]
fn an_archive_that_hangs_holds_up_only_its_own_readers() {
    let mut chain = Chain::new("seed", "10a 11a 12a 13a");
    chain.finalize("11a");
    let archived = [0, 1].map(|sequence| chain.writer.message(sequence, Parts::All).unwrap());
    let archive = Arc::new(SlowArchive(archived.into(), Barrier::new(2)));
    chain.writer.stream().set_archive(archive.clone());
    chain.writer.evict(2);
    chain.writer.commit().unwrap();

    let mut old = chain.subscribe(Options::default());
    let reading = std::thread::spawn(move || read(&mut old));
    archive.1.wait();
    chain.add("13b");
    assert!(read(&mut chain.subscribe(Options { from_block: Some(13), ..Options::default() })).contains("13b"));
    archive.1.wait();
    let told = reading.join().unwrap();
    assert!(told.contains("10a") && told.contains("13b") && !told.contains("13a"), "{told}");

    let mut old = chain.subscribe(Options::default());
    let reading = std::thread::spawn(move || old.poll().map(drop));
    archive.1.wait();
    chain.writer.rewind(0, &Mark::default()).unwrap();
    chain.writer.commit().unwrap();
    archive.1.wait();
    assert!(matches!(reading.join().unwrap(), Err(Error::Archive(_))), "its messages may be of either branch");
}

#[test]
fn a_discarded_space_of_several_pages_is_deleted_and_its_neighbour_kept() {
    use weir_stream::{Area, Space};
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let keys = |space: Space| (0..20_001).map(move |key| (space.numbered(0, key).into(), Some(Bytes::new())));
    store.ingest(Area::State, keys(Space(1)).chain(keys(Space(2)))).unwrap();
    let mut txn = store.begin();
    txn.discard(Space(1));
    txn.commit().unwrap();
    store.collect_garbage().unwrap();
    assert_eq!([1, 2].map(|space| store.scan(Area::State, &Space(space).key(&[])).count()), [0, 20_001]);
}
