//! The `nats://` sink against a real server.

use std::process::Command;
use std::sync::{Arc, Mutex};

use async_nats::jetstream::stream::Config;
use weir_sinks::{Context, SinkOptions};
use weir_stream::TableKind;
use weir_tests::sinks::{Nats, Proxy, Verdict, block_on};
use weir_tests::{assert_has, succeed, wait_for};

use crate::feed::{Feed, Live, refusal, table};

fn notes() -> Feed {
    Feed::new(vec![table("notes", TableKind::Append, &[], &["text:text"])])
}

/// Data as `SEQUENCE=TEXT`, and invalidations as `!SEQUENCE`.
fn story(server: &Nats, subject: &str) -> String {
    let words = server.events(subject).into_iter().filter_map(|event| match event["type"].as_str().unwrap() {
        "data" => Some(format!("{}={:.8}", event["sequence"], event["records"][0]["row"]["text"].as_str().unwrap())),
        "invalidate" => Some(format!("!{}", event["sequence"])),
        _ => None,
    });
    words.collect::<Vec<_>>().join(" ")
}

fn create(server: &Nats, config: Config) {
    server.with(|context| async move { context.create_or_update_stream(config).await.map(drop).unwrap() });
}

/// The ids of the data events that a client sends in these bytes.
fn ids(bytes: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(bytes);
    let data = text.split("HPUB ").filter(|message| message.contains("Weir-Type: data"));
    data.flat_map(str::lines).filter_map(|line| line.strip_prefix("Nats-Msg-Id: ")).map(Into::into).collect()
}

#[test]
fn k1_lost_acks_repeat_nothing_an_oversize_message_halts_and_the_undo_is_in_order() {
    let Some(server) = Nats::start() else { return };
    let (proxy, mut feed) = (Proxy::start(server.port), notes());
    let cx = feed.sink(&format!("nats://127.0.0.1:{}/app.notes", proxy.port));
    feed.block(&["notes+a"]);
    feed.drain(&cx);

    // The first try never arrives. The second does, and then nothing more gets through, its ack included.
    let sent = Arc::new(Mutex::new(Vec::new()));
    let tries = sent.clone();
    proxy.rule(move |bytes| {
        let mut tries = tries.lock().unwrap();
        match (tries.len(), ids(bytes).into_iter().next()) {
            (0, Some(id)) => {
                tries.push(id);
                Verdict::Answer(b"")
            }
            (1, Some(id)) => {
                tries.push(id);
                Verdict::LoseReply
            }
            (2, _) => Verdict::Answer(b""),
            _ => Verdict::Pass,
        }
    });
    feed.block(&["notes+b"]);
    let live = Live::start(&cx);
    wait_for("the unacknowledged message", || (story(&server, "app.notes") == "0=a 1=b").then_some(()));
    assert_eq!(live.report().position, Some(1), "the cursor follows acks");
    live.kill();
    proxy.rule(|_| Verdict::Pass);
    let sent = sent.lock().unwrap().clone();
    assert_eq!(sent[0], sent[1], "a repeat has the same id");

    // The fork voids that message. Then the old branch's twin comes back, which must not pass for a repeat.
    feed.fork(1);
    feed.block(&["notes+c"]);
    feed.drain(&cx);
    feed.fork(1);
    feed.block(&["notes+b"]);
    feed.block(&["notes+d"]);
    feed.block(&[format!("notes+{}", "x".repeat(1 << 20))]);
    feed.block(&["notes+e"]);
    assert_has(&feed.halts(&cx), &["sequence 3 (block 4) is too large", "help: raise the server's max_payload"]);
    assert_eq!(story(&server, "app.notes"), "0=a 1=b !1 1=c !1 1=b 2=d");
    assert_eq!(cx.activity.report().position, Some(3));

    feed.fork(3);
    feed.block(&["notes+f"]);
    feed.drain(&cx);
    assert_eq!(story(&server, "app.notes"), "0=a 1=b !1 1=c !1 1=b 2=d 3=f");
}

#[test]
fn nothing_passes_a_message_that_the_stream_refuses() {
    let Some(server) = Nats::start() else { return };
    let config = Config { name: "own".into(), subjects: vec!["notes".into()], ..Config::default() };
    create(&server, Config { max_message_size: 2000, ..config.clone() });
    let mut feed = notes();
    let cx = feed.sink(&format!("{}/notes", server.url()));
    for text in ["a", &"x".repeat(3000), "c"] {
        feed.block(&[format!("notes+{text}")]);
    }
    assert_has(&feed.halts(&cx), &["sequence 1 (block 2) is too large"]);
    assert_eq!(story(&server, "notes"), "0=a");
    create(&server, config);
    feed.drain(&cx);
    assert_eq!(story(&server, "notes"), "0=a 1=xxxxxxxx 2=c");
}

#[test]
fn it_goes_on_after_retention_and_starts_again_after_the_server_loses_all() {
    let Some(mut server) = Nats::start() else { return };
    let (proxy, mut feed) = (Proxy::start(server.port), notes());
    let cx = feed.sink(&format!("nats://127.0.0.1:{}", proxy.port));
    let purge = |server: &Nats| {
        server.with(
            |context| async move { context.get_stream("weir_feed").await.unwrap().purge().await.map(drop).unwrap() },
        )
    };
    feed.block(&["notes+a"]);
    feed.drain(&cx);
    purge(&server);

    // A consumer takes a message that the sink does not know to have arrived, and a fork then voids it.
    proxy.rule(|bytes| if ids(bytes).is_empty() { Verdict::Pass } else { Verdict::LoseReply });
    feed.block(&["notes+b"]);
    let live = Live::start(&cx);
    wait_for("the unacknowledged message", || (story(&server, "weir.feed") == "1=b").then_some(()));
    live.kill();
    purge(&server);
    proxy.rule(|_| Verdict::Pass);
    feed.fork(1);
    feed.block(&["notes+c"]);
    feed.drain(&cx);
    assert_eq!(story(&server, "weir.feed"), "!1 1=c");

    server.wipe();
    feed.drain(&cx);
    assert_eq!(story(&server, "weir.feed"), "0=a 1=c");
}

#[test]
fn a_subject_has_one_writer_until_it_is_released_taken_over_or_reset() {
    let Some(server) = Nats::start() else { return };
    let (mut feed, spec) = (notes(), format!("{}/notes", server.url()));
    let (first, second) = (feed.sink(&spec), Context { name: "second".into(), ..feed.sink(&spec) });
    feed.block(&["notes+a"]);
    feed.drain(&first);
    assert_has(&refusal(&second), &["already has a writer, the sink `out`"]);
    block_on(weir_sinks::release(&first)).unwrap();
    feed.block(&["notes+b"]);
    feed.drain(&second);

    let third = feed.sink_with(&spec, SinkOptions { take_over: true, ..SinkOptions::default() });
    feed.block(&["notes+c"]);
    feed.drain(&third);
    assert_has(&feed.halts(&second), &["already has a writer"]);
    assert_eq!(story(&server, "notes"), "0=a 1=b 2=c");

    block_on(weir_sinks::reset(&third)).unwrap();
    feed.drain(&third);
    assert_eq!(story(&server, "notes"), "!0 0=a 1=b 2=c");
}

#[test]
fn tls_is_verified_and_a_token_is_sent() {
    let folder = tempfile::TempDir::new().unwrap();
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=weir-test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem";
    succeed(Command::new("openssl").args(request.split_whitespace()).current_dir(&folder));
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    let secure = Nats::start_with(&["--tls", "--tlscert", &cert, "--tlskey", &key, "--auth", "hunter2"]);
    let (Some(secure), Some(plain), mut feed) = (secure, Nats::start(), notes()) else { return };
    let url = secure.url().replace("//", "//hunter2@");
    assert_has(&refusal(&feed.sink(&url)), &["certificate"]);
    assert_has(&refusal(&feed.sink(&format!("{}?tls=true", plain.url()))), &["has TLS"]);
    feed.block(&["notes+a"]);
    let cx = feed.sink(&format!("{url}?ca={cert}"));
    feed.drain(&cx);
    assert_eq!(cx.activity.report().position, Some(1));
}

#[test]
fn bad_addresses_are_refused_and_passwords_stay_hidden() {
    let (Some(server), Some(open)) = (Nats::start_with(&["--user", "app", "--pass", "hunter/2"]), Nats::start()) else {
        return;
    };
    let (mut feed, host) = (notes(), format!("127.0.0.1:{}", server.port));
    create(&open, Config { name: "all".into(), subjects: vec!["app.>".into()], ..Config::default() });
    for (spec, reason) in [
        (format!("nats://app:hunter3@{host}"), "authorization"),
        (format!("nats://app:hunter3@{host}/a.*"), "is not a subject"),
        (format!("nats://{host}/a%0D%0APUB"), "is not a subject"),
        (format!("nats://{host}?token=hunter3"), "unknown option"),
        ("nats://localhost:1/hunter3@127.0.0.1".into(), "percent-encoded"),
        ("nats:hunter3".into(), "write nats://HOST:PORT"),
        (format!("{}/app.notes", open.url()), "takes more than `app.notes`"),
    ] {
        let error = refusal(&feed.sink(&spec));
        assert!(error.contains(reason) && !error.contains("hunter"), "{error}");
    }
    feed.block(&["notes+a"]);
    let cx = feed.sink(&format!("nats://app:hunter%2F2@{host}"));
    feed.drain(&cx);
    assert_eq!(cx.activity.report().position, Some(1));
}
