use std::sync::{Arc, Mutex};

use mongodb::bson::{Bson, DateTime, Decimal128, doc};
use weir_stream::{Table, TableKind};
use weir_tests::assert_has;
use weir_tests::sinks::{Mongo, Proxy, Verdict};

use crate::feed::{Feed, I256_MIN, U256_MAX, bigint_min, every_type, extremes, plain, table};
use crate::simulation;

const DB: &str = "app";

fn decimal(text: &str) -> Decimal128 {
    text.parse().unwrap()
}

#[test]
fn m1_large_numbers_are_lossless_with_one_type_a_field() {
    let Some(server) = Mongo::start(false) else { return };
    let numbers = table("numbers", TableKind::Append, &[], &["u64:u64", "u256:u256"]);
    let mut feed = Feed::new(vec![every_type(), numbers, Table::json("docs")]);
    let (most, half) = (u64::MAX.to_string(), (1u64 << 63).to_string());
    feed.block(&[extremes(1), plain(2)]);
    feed.block(&[
        format!("numbers+{most}|{U256_MAX}"),
        format!("numbers+{half}|{half}"),
        "numbers+10|10".into(),
        "numbers+9|9".into(),
    ]);
    feed.block(&[format!(
        r#"docs+{{"_id":1,"a\u0000":[1,1.5,{half},0.12345678901234567891,"\ud800"],"$b":{{"c.d":null}}}}"#
    )]);
    feed.drain(&feed.sink(&server.url(DB)));

    let found = server.documents(DB, "every");
    let expected = doc! {
        "_id": {"id": 1i64}, "_cursor": 0i64, "id": 1i64, "flag": true, "small": i32::MIN, "signed": i64::MIN,
        "unsigned": decimal(&most), "float": 0.1, "u256": U256_MAX, "i256": I256_MIN, "big": bigint_min(),
        "text": "héllo", "bytes": "0x00ff", "address": format!("0x{}", "ab".repeat(20)),
        "time": DateTime::from_millis(1_700_000_000_000), "json": {"n": U256_MAX},
        "u64s": [decimal(&most), decimal(&half), decimal("0")], "u256s": [U256_MAX, "10000"], "i256s": [I256_MIN, "-1"],
        "_micros": {"time": 1_700_000_000_000_001i64},
    };
    assert_eq!(found[0], expected);
    for (name, value) in found[1].iter().filter(|(name, _)| *name != "json") {
        assert_eq!(Some(value.element_type()), expected.get(name).map(Bson::element_type), "{name}");
    }
    for sorted in [
        doc! {"find": "numbers", "sort": {"u64": 1}},
        doc! {"find": "numbers", "sort": {"u256": 1}, "collation": {"locale": "en", "numericOrdering": true}},
        doc! {"aggregate": "numbers", "cursor": {}, "pipeline": [{"$set": {"n": {"$toDecimal": "$u256"}}}, {"$sort": {"n": 1}}]},
    ] {
        let found = server.query(DB, sorted);
        assert_eq!(
            found.iter().map(|row| row.get_str("u256").unwrap()).collect::<Vec<_>>(),
            ["9", "10", &half, U256_MAX]
        );
    }
    let mut object = server.documents(DB, "docs").remove(0);
    object.remove("_id");
    let items =
        [1i64.into(), 1.5.into(), decimal(&half).into(), decimal("0.12345678901234567891").into(), Bson::from("�")];
    assert_eq!(object, doc! {"_cursor": 2i64, "__id": 1i64, "a�": &items[..], "$b": {"c.d": null}});
}

#[test]
fn m2_large_batches_are_split_and_an_oversize_document_halts() {
    let Some(server) = Mongo::start(true) else { return };
    let columns = ["id:u32", "text:text"];
    let mut feed = Feed::new(vec![
        table("kv", TableKind::Keyed, &["id"], &columns),
        table("log", TableKind::Append, &[], &columns),
    ]);
    let cx = feed.sink(&server.url(DB));
    let sizes = |collection: &str| {
        let sum = doc! {"$group": {"_id": null, "bytes": {"$sum": {"$strLenBytes": "$text"}}}};
        server.query(DB, doc! {"aggregate": collection, "cursor": {}, "pipeline": [sum]})[0].get_i32("bytes").unwrap()
    };
    feed.block(&(0..200).map(|id| format!("log+{id}|{}", "x".repeat(100_000))).collect::<Vec<_>>());
    // Together, the versions of this key are far past the limit.
    for size in [15_000_000, 9_000_000, 9_000_001] {
        feed.block(&[format!("kv=1|{}", "x".repeat(size))]);
    }
    feed.drain(&cx);
    assert_eq!((sizes("log"), sizes("kv")), (20_000_000, 9_000_001));
    feed.fork(2);
    feed.block(&["log+1|x"]);
    feed.block(&["log+2|x".into(), format!("kv=7|{}", "x".repeat(16 << 20))]);
    assert_has(&feed.halts(&cx), &["table `kv`", "id = 7", "block 4", "the limit is", "\nhelp: "]);
    assert_eq!((sizes("log"), sizes("kv"), cx.activity.report().block), (20_000_001, 15_000_000, Some(3)));

    server.command(DB, doc! {"collMod": "log", "validator": {"id": {"$ne": 13}}});
    feed.fork(3);
    feed.block(&["log+12|x", "log+13|x"]);
    assert_has(&feed.halts(&cx), &["table `log`", "record 1", "block 4", "validation"]);
}

#[test]
fn names_that_look_like_operators_or_paths_stay_names() {
    let Some(server) = Mongo::start(false) else { return };
    let mut feed =
        Feed::new(vec![table("kv", TableKind::Keyed, &["$gt", "a.b"], &["$gt:u32", "a.b:u32", "json:json"])]);
    let cx = feed.sink(&server.url(DB));
    let nested = |depth| "[".repeat(depth) + "1" + &"]".repeat(depth);
    // The deepest JSON that a stream takes has to fit in an undo document too.
    feed.block(&[r#"kv=1|1|{"$ref":"x","$set":{"$id":1}}"#.into(), format!("kv=2|2|{}", nested(90))]);
    feed.drain(&cx);
    let before = server.documents(DB, "kv");
    feed.block(&["kv-1|1", "kv=2|2|0"]);
    feed.drain(&cx);
    assert_eq!(server.documents(DB, "kv")[0].get_document("_id").unwrap(), &doc! {"_$gt": 2i64, "a.b": 2i64});
    feed.fork(1);
    feed.drain(&cx);
    let after = server.documents(DB, "kv");
    assert!(before.len() == 2 && before.iter().all(|document| after.contains(document)), "{after:?}");
}

fn simulate(is_replica_set: bool) {
    let Some(server) = Mongo::start(is_replica_set) else { return };
    let proxy = Proxy::start(server.port);
    let spec = format!("mongodb://127.0.0.1:{}/{DB}?directConnection=true", proxy.port);
    let is_write = |bytes: &[u8]| {
        ["insert", "update", "delete", "commitTransaction"]
            .iter()
            .any(|word| String::from_utf8_lossy(bytes).contains(word))
    };
    simulation::run(&spec, &proxy, (is_write, 14), |table| {
        let found = server.query(DB, doc! {"find": table, "sort": {"key": 1, "value": 1}});
        let line = |row: &mongodb::bson::Document| {
            ["key", "value", "_cursor"].map(|name| row.get_i64(name).unwrap().to_string()).join("|")
        };
        found.iter().map(line).collect::<Vec<_>>().join("\n")
    });
}

#[test]
fn m3_a_standalone_server_recovers_from_a_crash_between_any_two_writes() {
    simulate(false);
}

/// The driver goes on over a new connection with no error, so the sink never learns of the crash.
#[test]
fn m3_a_standalone_server_that_crashes_just_after_it_acknowledged_rows_still_has_them() {
    let Some(server) = Mongo::start(false) else { return };
    let (proxy, mut feed) = (Proxy::start(server.port), Feed::new(simulation::tables()));
    let sink = feed.sink(&format!("mongodb://127.0.0.1:{}/{DB}?directConnection=true", proxy.port));
    let server = Arc::new(Mutex::new(server));
    let mut crashing = Some(server.clone());
    proxy.rule(move |bytes| match crashing.take_if(|_| String::from_utf8_lossy(bytes).contains("insert")) {
        Some(server) => Verdict::BeforeReply(Box::new(move || server.lock().unwrap().restart())),
        None => Verdict::Pass,
    });
    feed.block(&["log+1|1"]);
    feed.drain(&sink);
    assert_eq!((Arc::strong_count(&server), server.lock().unwrap().documents(DB, "log").len()), (1, 1));
}

#[test]
fn a_replica_set_recovers_from_a_crash_in_any_transaction() {
    simulate(true);
}

#[test]
fn a_destination_has_one_writer_and_blocks_are_documents() {
    for is_replica_set in [false, true] {
        let Some(server) = Mongo::start(is_replica_set) else { return };
        simulation::ownership(&server.url(DB), || server.documents(DB, "log").len());

        let mut blocks = Feed::of("example.Block", Vec::new());
        blocks.raw_block(vec![0, 1, 2]);
        blocks.drain(&blocks.sink(&server.url(DB)));
        assert_eq!(server.documents(DB, "blocks")[0].get_binary_generic("payload").unwrap(), &[0, 1, 2]);
    }
}

#[test]
fn a_refusal_that_may_pass_is_retried_and_any_other_halts() {
    let Some(server) = Mongo::start(false) else { return };
    let mut feed = Feed::new(simulation::tables());
    let sink = feed.sink(&server.url(DB));
    let mut refuse_once = |code: i32| {
        let data = doc! {"failCommands": ["insert"], "errorCode": code};
        server.command("admin", doc! {"configureFailPoint": "failCommand", "mode": {"times": 1}, "data": data});
        feed.block(&[format!("log+{code}|0")]);
        feed.try_drain(&sink)
    };
    // A write conflict, an election, overload, a full disk, and then a lack of rights.
    for code in [112, 189, 365, 14031] {
        refuse_once(code).unwrap();
    }
    assert!(refuse_once(13).is_err());
    assert_eq!((server.documents(DB, "log").len(), &sink.activity.report().detail["retries"]), (4, &4.into()));
}
