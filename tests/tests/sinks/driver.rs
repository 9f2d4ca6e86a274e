//! What all sinks share: bounds, specs and secrets.

use weir_sinks::{Context, SinkConfig, SinkOptions, describe};
use weir_tests::sinks::{Mongo, Nats, Postgres, Readers, Receiver, block_on};
use weir_tests::{assert_has, free_port, wait_for};

use crate::feed::{Feed, Live, refusal};
use crate::simulation::tables;

#[test]
fn c7_a_partial_batch_is_flushed_before_success_and_the_stop_is_exact() {
    let (Some(server), Some(readers)) = (Postgres::start(), Readers::find()) else { return };
    let (receiver, mut feed) = (Receiver::start(), Feed::new(tables()));
    (1..=9).for_each(|block| feed.block(&[format!("log+{block}|0")]));
    feed.finalize(9);
    let folder = format!("parquet:{}", feed.folder.path().join("out").display());
    for spec in ["null", &server.url("postgres"), &folder, &format!("webhook:{}", receiver.url())] {
        let cx = Context { stop_block: Some(5), ..feed.sink(spec) };
        // The second run finds nothing left to do.
        for _ in 0..2 {
            block_on(weir_sinks::run(cx.clone())).unwrap();
            let report = cx.activity.report();
            assert_eq!((report.block, report.position), (Some(5), Some(5)), "{spec}");
        }
    }
    assert_eq!(server.sql("postgres", "SELECT count(*), max(key) FROM log"), "5|5");
    let query = "SELECT count(*), max(key) FROM 'out/log/000000000001-000000000005.parquet'";
    assert_eq!(readers.sql(feed.folder.path(), &[query]), "5|5");
    assert_eq!(receiver.requests().len(), 5);
}

#[test]
fn a_bad_spec_is_refused_with_the_way_out_and_no_secret() {
    let (feed, port) = (Feed::new(tables()), free_port());
    let file = feed.folder.path().join("file");
    std::fs::write(&file, "").unwrap();
    for (spec, cause) in [
        ("postgress".into(), "not a kind of sink"),
        ("mysql://me:SECRET@127.0.0.1/db".into(), "not a kind of sink"),
        ("${WEIR_UNSET}".into(), "WEIR_UNSET is not set"),
        (format!("postgres://me:SECRET@127.0.0.1:{port}/db"), "refused"),
        (format!("postgres://me:SECRET@127.0.0.1:{port}/db?sslmode=SECRET"), "unknown sslmode"),
        (format!("postgres://me:pw@127.0.0.1:{port}/db?SECRET=1"), "not valid"),
        (format!("mongodb://me:SECRET@127.0.0.1:{port}"), "names no database"),
        (format!("mongodb://me:SECRET/x@127.0.0.1:{port}/db"), "not valid"),
        (format!("mongodb://me:SECRET@127.0.0.1:{port}/db?serverSelectionTimeoutMS=50"), "no primary"),
        (format!("parquet:{}/out", file.display()), "not a folder"),
        ("parquet:ftp://me:SECRET@127.0.0.1/out".into(), "`ftp:`"),
        ("webhook:127.0.0.1/SECRET".into(), "not valid"),
        (format!("function:http://127.0.0.1:{port}/SECRET?key=SECRET"), "refused"),
    ] {
        let error = refusal(&feed.sink(&spec));
        assert_has(&error, &[cause, "\nhelp: "]);
        assert!(!error.contains("SECRET"), "{error}");
    }
}

#[test]
fn a_bad_option_is_refused() {
    let feed = Feed::new(tables());
    let (hook, none) = (&*format!("webhook:http://127.0.0.1:{}", free_port()), SinkOptions::default);
    let folder = &*format!("parquet:{}", feed.folder.path().join("out").display());
    for (spec, options, cause) in [
        ("stdout", SinkOptions { db_schema: Some("x".into()), ..none() }, "--db-schema does not apply"),
        (hook, SinkOptions { headers: vec!["Bearer SECRET".into()], ..none() }, "--header is not valid"),
        (hook, SinkOptions { headers: vec!["A: b\r\nC: SECRET".into()], ..none() }, "--header is not valid"),
        (hook, SinkOptions { signing_secret: Some("SECRET".into()), ..none() }, "--signing-secret is not"),
        (folder, SinkOptions { tables: vec!["logs=x".into()], ..none() }, "its tables are kv, log"),
        (folder, SinkOptions { tables: vec!["kv=log".into()], ..none() }, "two tables would be called `log`"),
        (folder, SinkOptions { tables: vec!["_weir".into()], ..none() }, "cannot be called"),
    ] {
        let error = refusal(&feed.sink_with(spec, options));
        assert_has(&error, &[cause, "\nhelp: "]);
        assert!(!error.contains("SECRET"), "{error}");
    }
}

#[test]
fn a_spec_is_shown_without_its_secrets() {
    for (spec, shown) in [
        ("postgres://me:pw@db:5432/app?password=pw", "postgres://db:5432/…"),
        ("mongodb://me:pw@a:1,b:2/app", "mongodb://…"),
        ("webhook:https://hooks.example/T0/KEY", "webhook:https://hooks.example/…"),
        ("function:${URL}", "function:${URL}"),
        ("parquet:s3://bucket/prefix?secret_access_key=KEY", "parquet:s3://bucket/…"),
        ("parquet:/data/out", "parquet:/data/out"),
    ] {
        assert_eq!(describe(&SinkConfig { spec: spec.into(), ..SinkConfig::default() }), shown);
    }
}

#[test]
fn an_outage_shows_in_the_status_and_is_outlived() {
    let Some(mut server) = Postgres::start() else { return };
    let mut feed = Feed::new(tables());
    let sink = Live::start(&feed.sink(&server.url("postgres")));
    feed.block(&["log+1|1"]);
    sink.wait_for_block(1);
    server.crash();
    feed.block(&["log+2|2"]);
    let report = wait_for("a retry", || Some(sink.report()).filter(|report| report.error.is_some()));
    assert_eq!((report.state, report.block), (weir_stream::Phase::Retrying, Some(1)));
    server.restart();
    sink.wait_for_block(2);
    wait_for("the error to clear", || sink.report().error.is_none().then_some(()));
    sink.stop();
    assert_eq!(server.sql("postgres", "SELECT count(*) FROM log"), "2");
}

#[test]
fn a_sink_starts_where_it_is_told_and_a_reset_never_removes_what_was_pruned() {
    let mut feed = Feed::new(tables());
    let out = feed.folder.path().join("out");
    let from = |from_sequence| SinkOptions { from_sequence, ..SinkOptions::default() };
    let spec = format!("parquet:{}", out.display());
    (1..=3).for_each(|block| feed.block(&[format!("log+{block}|0")]));
    feed.finalize(3);
    feed.writer.prune(2).unwrap();
    feed.writer.commit().unwrap();
    assert_has(&refusal(&feed.sink(&spec)), &["was pruned", "--from-sequence 2"]);

    let cx = feed.sink_with(&spec, from(Some(5)));
    feed.drain(&cx);
    (4..=8).for_each(|block| feed.block(&[format!("log+{block}|0")]));
    feed.finalize(8);
    feed.drain(&cx);
    feed.writer.prune(6).unwrap();
    feed.writer.commit().unwrap();
    assert_has(&block_on(weir_sinks::reset(&cx)).unwrap_err().to_string(), &["could not be written again"]);
    assert_eq!(crate::parquet::ranges(&out.join("log")), [(6, 8)]);
}

#[test]
fn a_new_node_takes_over_once_it_has_caught_up_and_agrees() {
    let Some(server) = Postgres::start() else { return };
    let take_over =
        |feed: &Feed| feed.sink_with(&server.url("postgres"), SinkOptions { take_over: true, ..Default::default() });
    let grow = |feed: &mut Feed, last: u64| {
        (feed.head() + 1..=last).for_each(|block| feed.block(&[format!("log+{block}|0")]));
        feed.finalize(last);
    };
    let (mut lost, mut other, mut new) = (Feed::new(tables()), Feed::new(tables()), Feed::new(tables()));
    grow(&mut lost, 4);
    lost.drain(&take_over(&lost));

    (0..5).for_each(|_| other.block::<&str>(&[]));
    other.finalize(5);
    assert_has(&other.halts(&take_over(&other)), &["not from stream"]);
    grow(&mut new, 2);
    assert_has(&new.halts(&take_over(&new)), &["at block 4 already"]);
    let sink = Live::start(&take_over(&new));
    grow(&mut new, 6);
    sink.wait_for_block(6);
    sink.stop();
    assert_eq!(server.sql("postgres", "SELECT count(*), sum(key) FROM log"), "6|21");
}

#[test]
fn a_server_that_may_be_on_another_machine_needs_tls_unless_the_url_does_without() {
    let (Some(postgres), Some(mongo), Some(nats)) = (Postgres::start(), Mongo::start(false), Nats::start()) else {
        return;
    };
    let feed = Feed::new(tables());
    for (url, plain) in [
        (postgres.url("postgres") + "?connect_timeout=9&", "sslmode=disable"),
        (mongo.url("app") + "?serverSelectionTimeoutMS=2000&", "tls=false"),
        (nats.url() + "?", "tls=false"),
    ] {
        // The resolver takes this for the loopback address, and weir for a name.
        let url = url.replace("127.0.0.1", "127.1");
        assert_has(&refusal(&feed.sink(url.trim_end_matches(['?', '&']))), &["TLS", "network that you trust"]);
        block_on(weir_sinks::check(&feed.sink(&(url + plain)))).unwrap();
    }
}
