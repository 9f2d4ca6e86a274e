use std::fs;
use std::path::Path;

use alloy_primitives::Signed;
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio_util::sync::CancellationToken;
use weir_sinks::{Context, SinkOptions};
use weir_stream::{Table, TableKind};
use weir_tests::assert_has;
use weir_tests::sinks::{Proxy, Readers, S3, Verdict, block_on};

use crate::feed::{Feed, I256_MIN, Live, U256_MAX, bigint_min, every_type, extremes, refusal, table};
use crate::simulation::{self, tables};

fn sink(feed: &Feed, options: SinkOptions) -> Context {
    feed.sink_with(&format!("parquet:{}", feed.folder.path().join("out").display()), options)
}

/// The ranges that the files in a folder are named by.
pub fn ranges(folder: &Path) -> Vec<(u64, u64)> {
    let names =
        fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let range = |name: String| {
        let (first, last) = name.strip_suffix(".parquet").unwrap().split_once('-').unwrap();
        (first.parse().unwrap(), last.parse().unwrap())
    };
    let mut ranges: Vec<_> = names.filter(|name| !name.starts_with('_')).map(range).collect();
    ranges.sort();
    assert!(ranges.windows(2).all(|pair| pair[0].1 + 1 == pair[1].0), "{ranges:?}");
    ranges
}

/// Copies a prefix of the bucket to a folder.
pub fn download(server: &S3, prefix: &str, folder: &Path) {
    let bucket = server.bucket();
    let _ = fs::remove_dir_all(folder.join(prefix));
    block_on(async {
        for object in bucket.list(Some(&prefix.into())).try_collect::<Vec<_>>().await.unwrap() {
            let path = folder.join(object.location.as_ref());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bucket.get(&object.location).await.unwrap().bytes().await.unwrap()).unwrap();
        }
    });
}

fn noise(seed: u64, bytes: usize) -> String {
    let mut noise = vec![0; bytes];
    StdRng::seed_from_u64(seed).fill_bytes(&mut noise);
    const_hex::encode(noise)
}

#[test]
fn o1_kills_and_503s_leave_whole_files_with_no_gap_or_overlap() {
    let (Some(server), Some(readers)) = (S3::start(), Readers::find()) else { return };
    let proxy = Proxy::start(server.address.rsplit_once(':').unwrap().1.parse().unwrap());
    let spec = format!("parquet:{}", server.url("out").replace(&server.address, &format!("127.0.0.1:{}", proxy.port)));
    let columns = ["block:u64", "noise:bytes"];
    let mut feed = Feed::new(["a", "b"].map(|name| table(name, TableKind::Append, &[], &columns)).into());
    let cx = feed.sink(&spec);
    let is_write = |bytes: &[u8]| ["PUT /", "POST /", "DELETE /"].iter().any(|verb| bytes.starts_with(verb.as_bytes()));
    let mut kills = 0;
    // The last of these runs is killed in the middle of an upload in parts.
    for (writes, size) in (0..16).map(|writes| (writes, 10)).chain([(100, 12 << 20)]) {
        let block = feed.head() + 1;
        feed.block(&[format!("a+{block}|{}", noise(block, size)), format!("b+{block}|00")]);
        feed.finalize(block);
        let (mut left, kill) = (writes, CancellationToken::new());
        let killed = kill.clone();
        proxy.rule(move |bytes| {
            left -= i32::from(is_write(bytes));
            if left < 0 || String::from_utf8_lossy(&bytes[..bytes.len().min(200)]).contains("partNumber=2") {
                kill.cancel();
            }
            if kill.is_cancelled() { Verdict::Answer(b"") } else { Verdict::Pass }
        });
        let run = weir_sinks::run(Context { stop_block: Some(block), ..cx.clone() });
        kills += u32::from(block_on(killed.run_until_cancelled(run)).transpose().unwrap().is_none());
        download(&server, "out", feed.folder.path());
        for (first, last) in ranges(&feed.folder.path().join("out/a")) {
            let file = fs::read(feed.folder.path().join(format!("out/a/{first:012}-{last:012}.parquet"))).unwrap();
            assert!(file.ends_with(b"PAR1"));
        }
    }
    assert!(kills >= 10, "{kills}");

    let mut writes = 0;
    proxy.rule(move |bytes| {
        writes += u32::from(is_write(bytes));
        match writes % 4 {
            1 if is_write(bytes) => {
                Verdict::Answer(b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            }
            _ => Verdict::Pass,
        }
    });
    feed.drain(&cx);
    download(&server, "out", feed.folder.path());
    for name in ["a", "b"] {
        let found = ranges(&feed.folder.path().join("out").join(name));
        assert_eq!((found[0].0, found[found.len() - 1].1), (1, 17));
    }
    let queries = ["a", "b"]
        .map(|name| format!("SELECT count(*), sum(block), max(octet_length(noise)) FROM 'out/{name}/*.parquet'"));
    assert_eq!(readers.sql(feed.folder.path(), &[&queries[0], &queries[1]]), "17|153|12582912\n17|153|1");
    assert_eq!(fs::read_dir(feed.folder.path().join("out/_weir/staging")).into_iter().flatten().count(), 0);
}

#[test]
fn o2_values_are_lossless_under_one_schema_for_other_readers() {
    let Some(readers) = Readers::find() else { return };
    let mut feed = Feed::new(vec![every_type()]);
    let cx = sink(&feed, SinkOptions::default());
    // `absent` is all null in the first file, and most columns are in the last.
    for records in [vec![extremes(1), extremes(2)], vec![extremes(3) + "|here"], vec!["every-2".into()]] {
        feed.block(&records);
        feed.finalize(feed.head());
        feed.drain(&cx);
    }
    let folder = feed.folder.path();
    assert_eq!(ranges(&folder.join("out/every")), [(1, 1), (2, 2), (3, 3)]);
    let newest =
        "SELECT * FROM 'out/every/*.parquet' QUALIFY _cursor = max(_cursor) OVER (PARTITION BY id) AND _op = 'upsert'";
    let twice = |text: &str| (text.parse::<Signed<1024, 16>>().unwrap() * Signed::try_from(2i64).unwrap()).to_string();
    assert_eq!(
        readers.sql(
            folder,
            &[&format!(
                "SELECT list(id ORDER BY id), sum(u256::BIGNUM), sum(big::BIGNUM), max(absent) FROM ({newest})"
            )]
        ),
        format!("[1, 3]|{}|{}|here", twice(U256_MAX), twice(&bigint_min()))
    );
    let (most, big) = (u64::MAX, bigint_min());
    let code = "row = pq.read_table('out/every').to_pylist()[0]; row['address'] = row['address'].hex(); print(*row.values(), sep='|')";
    let expected = format!(
        "0|1|True|-2147483648|-9223372036854775808|{most}|0.1|{U256_MAX}|{I256_MIN}|{big}|héllo|b'\\x00\\xff'|{}\
         |2023-11-14 22:13:20.000001+00:00|{{\"n\":{U256_MAX}}}|[{most}, 9223372036854775808, 0]|['{U256_MAX}', '10000']\
         |['{I256_MIN}', '-1']|None|upsert",
        "ab".repeat(20)
    );
    assert_eq!(readers.python(folder, code), expected);
}

#[test]
fn o3_files_hold_final_blocks_only_and_are_flushed_by_age() {
    let Some(readers) = Readers::find() else { return };
    let mut feed = Feed::new(tables());
    let live = Live::start(&sink(&feed, SinkOptions { flush_seconds: Some(1), ..Default::default() }));
    feed.block(&["log+1|1"]);
    feed.block(&["log+2|0"]);
    feed.finalize(1);
    feed.fork(1);
    live.wait_for_block(1);
    (2..=5).for_each(|_| feed.block::<&str>(&[]));
    feed.finalize(5);
    live.wait_for_block(5);
    feed.block(&["log+6|1"]);
    feed.block(&["log+7|0"]);
    feed.finalize(6);
    live.wait_for_block(6);
    live.stop();
    assert_eq!(ranges(&feed.folder.path().join("out/log")), [(1, 1), (2, 6)]);
    assert_eq!(
        readers.sql(feed.folder.path(), &["SELECT key, value FROM 'out/log/*.parquet' ORDER BY key"]),
        "1|1\n6|1"
    );
}

#[test]
fn o3_files_are_flushed_by_size() {
    let mut feed = Feed::of("example.Block", Vec::new());
    (0..40).for_each(|seed| feed.raw_block(const_hex::decode(noise(seed, 200_000)).unwrap()));
    feed.finalize(40);
    feed.drain(&sink(&feed, SinkOptions { file_mib: Some(2), flush_seconds: Some(3600), ..Default::default() }));
    assert_eq!(ranges(&feed.folder.path().join("out/blocks")), [(1, 12), (13, 24), (25, 36), (37, 40)]);
}

#[test]
fn json_columns_are_inferred_once_and_nothing_is_lost() {
    let Some(readers) = Readers::find() else { return };
    let mut feed = Feed::new(vec![Table::json("docs")]);
    let cx = sink(&feed, SinkOptions { tables: vec!["../up".into()], ..Default::default() });
    let late = format!(r#"docs+{{"n":{U256_MAX},"s":"b\n","new":true}}"#);
    for records in [&[r#"docs+{"n":1,"f":1,"s":"a","o":{"x":[1]}}"#, r#"docs+{"f":1.5,"_cursor":true}"#][..], &[&late]]
    {
        feed.block(records);
        feed.finalize(feed.head());
        feed.drain(&cx);
    }
    let expected = format!(
        "(0, 1, 1.0, 'a', '{{\"x\":[1]}}', None, None)\n(0, None, 1.5, None, None, True, None)\n\
         (1, None, None, 'b\\n', None, None, '{{\"n\":{U256_MAX},\"new\":true}}')"
    );
    let code = "for row in pq.read_table('out/..%2Fup').to_pylist(): print(tuple(row.values()))";
    assert_eq!(readers.python(feed.folder.path(), code), expected);
    assert_eq!(cx.activity.report().detail["rows_with_extra"], 1);
}

#[test]
fn a_folder_has_one_writer_and_other_files_are_left_alone() {
    let feed = Feed::new(tables());
    let (cx, out) = (sink(&feed, SinkOptions::default()), feed.folder.path().join("out"));
    block_on(weir_sinks::check(&cx)).unwrap();
    assert!(!out.exists());
    fs::create_dir_all(out.join("log")).unwrap();
    fs::write(out.join("log/mine.parquet"), "").unwrap();
    assert_has(&refusal(&cx), &["`log` holds rows"]);
    fs::rename(out.join("log/mine.parquet"), out.join("log/_notes")).unwrap();
    let rows = || ranges(&out.join("log")).iter().map(|(first, last)| (last + 1 - first) as usize).sum();
    simulation::ownership(&cx.config.spec, rows);
    assert!(out.join("log/_notes").exists());
}
