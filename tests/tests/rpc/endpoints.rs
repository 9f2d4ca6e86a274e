//! Rate limits, outages, failover, wrong chains and secrets.

use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use weir_sources::{Detail, SourceOptions};
use weir_stream::Phase;
use weir_tests::rpc::{Chain, Finalized, Proxy, Reply, Source, Upstream, refusal};
use weir_tests::{Node, json_lines, plugin, succeed, weir};

use crate::{DETAILS, assert_level, bounded, follow, options};

fn refused(specs: &[String], options: SourceOptions) -> String {
    format!("{:#}", Source::add(specs, options).err().expect("an error"))
}

#[test]
fn r3_retry_after_is_honoured_and_no_range_is_split() {
    type Throttle = fn() -> Reply;
    fn busy(retry_after: String) -> Reply {
        Reply { headers: vec![("retry-after", retry_after)], ..Reply::new(429, "slow down") }
    }
    let cases: [(Throttle, u64); 4] = [
        (|| busy("2".into()), 2000),
        (|| busy(httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3))), 2000),
        (|| Reply::error(200, refusal(-32005, "daily request count exceeded, request rate limited")), 50),
        (
            || {
                Reply::error(
                    200,
                    json!({"code": -32005, "data": {"rate": {"backoff_seconds": 1}}, "message": "project ID request rate exceeded"}),
                )
            },
            1000,
        ),
    ];
    std::thread::scope(|scope| {
        for (throttle, least_ms) in cases {
            scope.spawn(move || {
                let proxy = Proxy::start(Chain::new(3000));
                let times = Arc::new(Mutex::new(Vec::new()));
                let seen = times.clone();
                proxy.on_request(move |calls, _| {
                    calls.iter().find_map(|call| call.range())?;
                    let mut seen = seen.lock().unwrap();
                    seen.push(Instant::now());
                    (seen.len() == 1).then(throttle)
                });
                let mut source = follow(&[proxy.spec()], options(Detail::Logs));
                assert_level(&mut source, &proxy);
                let (times, ranges) = (times.lock().unwrap().clone(), proxy.ranges());
                assert!(times[1] - times[0] >= Duration::from_millis(least_ms));
                assert_eq!(ranges[0], ranges[1]);
                source.wait("recovery", |it| {
                    it.endpoint(0)["state"] == "healthy" && it.endpoint(0)["concurrency"].as_u64() > Some(4)
                });
            });
        }
    });
}

#[test]
fn the_rate_limit_holds_and_headers_and_compression_are_used() {
    let proxy = Proxy::start(Chain::new(120));
    proxy.on_request(|calls, chain| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&Reply::answering(calls, |call| chain.answer(call)).body).unwrap();
        Some(Reply {
            body: gzip.finish().unwrap(),
            headers: vec![("content-encoding", "gzip".into())],
            ..Reply::new(200, "")
        })
    });
    let rpc_header = vec!["X-Key@127.0.0.1: ${HOME}".into()];
    let options = SourceOptions { rpc_rate: Some(50.0), rpc_header, rpc_poll_ms: None, ..bounded(Detail::Full, 1, 50) };
    let start = Instant::now();
    let mut source = follow(&[proxy.spec()], options);
    source.ended().unwrap();
    assert_level(&mut source, &proxy);
    assert!(start.elapsed() >= Duration::from_millis(1500), "100 calls at 50 a second");
    assert_eq!(proxy.header("x-key"), std::env::var("HOME").ok());
    assert!(proxy.header("accept-encoding").unwrap().contains("gzip"));
    assert_eq!(source.endpoint(0)["methods"]["eth_getBlockReceipts"], 50);
    assert!(source.config.options.rpc_header[0].contains("${"), "it is stored unexpanded");
}

#[test]
fn r11_another_chain_is_refused_at_the_start_and_at_failover() {
    let (primary, backup) = (Proxy::start(Chain::new(100)), Proxy::start(Chain { id: 5, ..Chain::new(200) }));
    let specs = [primary.spec(), backup.spec()];
    let error = refused(&specs, options(Detail::Full));
    assert!(error.contains("chain 5") && error.contains("chain 1") && error.contains("help:"), "{error}");

    backup.with(|chain| *chain = Chain::new(100));
    let mut source = follow(&specs, options(Detail::Full));
    assert_level(&mut source, &primary);
    source.stop();
    backup.with(|chain| (chain.id, chain.head) = (5, 200));
    source.start().wait_for_phase(Phase::Running);
    primary.on_request(|_, _| Some(Reply::new(503, "down")));
    source.wait("the refusal", |it| {
        it.endpoint(1)["state"] == "refused" && it.activity.report().state == Phase::Retrying
    });
    assert_eq!(source.status().progress.number(), Some(100));
    primary.on_request(|_, _| None);
    primary.with(|chain| chain.head = 105);
    assert_level(&mut source, &primary);
}

#[test]
fn r11_a_dev_chain_that_was_reset_is_refused() {
    // With a final block stored, and with none; while running, and while stopped.
    for (detail, from, head, is_running) in [
        (Detail::Full, 0, 3, true),
        (Detail::Full, 10, 3, true),
        (Detail::Full, 10, 25, true),
        (Detail::Logs, 10, 20, true),
        (Detail::Logs, 0, 500, false),
        (Detail::Logs, 10, 25, false),
    ] {
        let proxy = Proxy::start(Chain { finalized: Finalized::At(0), ..Chain::new(20) });
        let mut source = follow(&[proxy.spec()], SourceOptions { from: Some(from.into()), ..options(detail) });
        assert_level(&mut source, &proxy);
        proxy.wait_for_polls();
        let before = source.status();
        if !is_running {
            source.stop();
        }
        proxy.with(|chain| (chain.seed, chain.head) = (2, head));
        if !is_running {
            source.start();
        }
        let error = format!("{:#}", source.ended().unwrap_err());
        assert!(error.contains("reset"), "{error}");
        assert_eq!(source.status(), before);
    }
}

#[test]
fn r12_a_broken_endpoint_is_left_for_another_and_an_outage_is_waited_out() {
    type Break = fn() -> Reply;
    let breaks: [Break; 3] = [
        || Reply { hangs: true, ..Reply::new(200, r#"{"jsonrpc":"2.0","id":0,"res"#) },
        || Reply::new(200, "<html>Welcome</html>"),
        || Reply::new(200, "{}"),
    ];
    std::thread::scope(|scope| {
        for (detail, broken) in DETAILS.into_iter().flat_map(|detail| breaks.map(|it| (detail, it))) {
            scope.spawn(move || {
                let (primary, backup) = (Proxy::start(Chain::new(10)), Proxy::start(Chain::new(10)));
                let options = SourceOptions { rpc_timeout_ms: Some(1000), ..options(detail) };
                let mut source = follow(&[primary.spec(), backup.spec()], options);
                assert_level(&mut source, &primary);
                primary.on_request(move |_, _| Some(broken()));
                backup.with(|chain| chain.head = 200);
                assert_level(&mut source, &backup);

                backup.on_request(move |_, _| Some(broken()));
                source.wait("both to fail", |it| (0..2).all(|index| it.endpoint(index)["state"] == "failing"));
                source.wait_for_phase(Phase::Retrying);
                primary.with(|chain| chain.head = 210);
                primary.on_request(|_, _| None);
                assert_level(&mut source, &primary);
                source.wait_for_phase(Phase::Running);
            });
        }
    });
}

#[test]
fn r12_other_chains_carry_on_while_all_of_one_chains_endpoints_are_down() {
    let (node, down, up) = (Node::start(), Proxy::start(Chain::new(10)), Proxy::start(Chain::new(10)));
    for (name, proxy) in [("down", &down), ("up", &up)] {
        node.ok(&["source", "add", name, &proxy.spec(), "--rpc-poll-ms", "10"]);
        node.wait_for_block(name, 10);
    }
    down.on_request(|_, _| Some(Reply::new(503, "down")));
    node.wait_for_state("sources", "down", "retrying");
    up.with(|chain| chain.head = 30);
    node.wait_for_block("up", 30);
    assert_eq!(node.part("sources", "down")["state"], "retrying");
}

#[test]
fn a_block_that_cannot_be_read_is_named_and_retried() {
    let proxy = Proxy::start(Chain::new(10));
    proxy.on_call(|call, chain| {
        let mut result = chain.answer(call)?;
        if call.params == json!(["0x7", true]) {
            result["gasUsed"] = "plenty".into();
        }
        Ok(result)
    });
    let mut source = follow(&[proxy.spec()], options(Detail::Full));
    source.wait("the cause", |it| {
        it.activity.report().error.is_some_and(|it| it.contains("`plenty`") && it.contains("block 7"))
    });
    proxy.on_call(|call, chain| chain.answer(call));
    assert_level(&mut source, &proxy);
}

#[test]
fn an_endpoint_whose_head_stands_still_makes_way() {
    let (stuck, moving) = (Proxy::start(Chain::new(10)), Proxy::start(Chain::new(20)));
    assert_level(&mut follow(&[stuck.spec(), moving.spec()], options(Detail::Logs)), &moving);
}

#[test]
fn tls_needs_a_certificate_that_the_system_trusts() {
    let folder = tempfile::tempdir().unwrap();
    let make = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=node -keyout key -out certificate \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    succeed(Command::new("openssl").args(make.split_whitespace()).current_dir(folder.path()));
    let [certificate, key] = ["certificate", "key"].map(|name| std::fs::read(folder.path().join(name)).unwrap());
    let proxy = Proxy::serve(Chain::new(200), Some(tonic::transport::Identity::from_pem(certificate, key)));
    for spec in [proxy.spec(), proxy.spec().replace("https", "wss")] {
        let error = refused(&[spec], options(Detail::Logs));
        assert!(error.contains("certificate"), "{error}");
    }
    let mut run = weir(&folder.path().join("data"));
    run.env("SSL_CERT_FILE", folder.path().join("certificate"));
    let events = json_lines(&succeed(run.args(["run", &plugin("logs"), "--source", &proxy.spec(), "--to", "100"])));
    assert_eq!(events.iter().filter(|event| event["type"] == "data").count(), 75);
}

#[test]
fn bad_settings_and_dead_endpoints_get_the_cause_and_a_way_out() {
    let proxy = Proxy::start(Chain::new(10));
    let other_host = proxy.spec().replace("127.0.0.1", "localhost");
    let dead = format!("evm-rpc:http://127.0.0.1:{}", weir_tests::free_port());
    let base = options(Detail::Full);
    let with_header = |header: &str| SourceOptions { rpc_header: vec![header.into()], ..base.clone() };
    for (specs, options, cause) in [
        (vec![dead.clone()], base.clone(), "cannot connect"),
        (vec![proxy.url.clone()], base.clone(), "write evm-rpc:http://127.0.0.1"),
        (vec!["evm-rpc:localhost:8545".into()], base.clone(), "http://"),
        (vec!["evm-rpc:${WEIR_UNSET}".into()], base.clone(), "WEIR_UNSET"),
        (vec!["evmrpc:x".into()], base.clone(), "`evmrpc` is not a kind"),
        (vec!["demo:speed=2".into()], base.clone(), "`speed=2`"),
        (vec!["demo".into()], options(Detail::Logs), "only `evm-rpc`"),
        (vec![proxy.spec()], bounded(Detail::Full, 5, 4), "after its end"),
        (vec![proxy.spec()], SourceOptions { rpc_rate: Some(0.0), ..base.clone() }, "--rpc-rate"),
        (vec![proxy.spec()], with_header("nonsense"), "no value"),
        (vec![proxy.spec(), other_host], with_header("Key: 1"), "several hosts"),
    ] {
        let error = refused(&specs, options);
        assert!(error.contains(cause) && error.contains("\nhelp: "), "{error}");
    }
    assert_level(&mut follow(&[dead, proxy.spec()], base), &proxy);
}
