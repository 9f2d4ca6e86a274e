use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;
use tonic::transport::Endpoint;
use tonic::{Code, Request};
use weir_firehose::pb::firehose;
use weir_stream::pb::admin_client::AdminClient;
use weir_stream::pb::streams_client::StreamsClient;
use weir_stream::pb::{ExecuteRequest, InfoRequest, ListRequest, ReadStateRequest, SubscribeRequest};
use weir_tests::sinks::block_on;
use weir_tests::{Node, PATIENCE, assert_has, failure, free_port, plugin, succeed, wait_for, weir};

use crate::support::*;

fn node_with_streams(args: &[&str]) -> Node {
    let node = Node::start_with(args);
    node.ok(&["source", "add", "mine", "push"]);
    node.ok(&["source", "add", "other", "push"]);
    node
}

fn with_headers<T>(message: T, headers: &[(&'static str, &str)]) -> Request<T> {
    let mut request = Request::new(message);
    for (name, value) in headers.iter().filter(|(_, value)| !value.is_empty()) {
        request.metadata_mut().insert(*name, value.parse().unwrap());
    }
    request
}

fn code<T>(outcome: Result<T, tonic::Status>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

/// What every gRPC call that reads gives a token, for the chain and the plugin; then what Admin gives.
fn grpc_codes(node: &Node, token: &str) -> ([Code; 6], Code) {
    let headers = [("x-api-key", token), ("weir-stream", "chain")];
    block_on(async {
        let channel = Endpoint::from_shared(format!("http://{}", node.grpc)).unwrap().connect().await.unwrap();
        let mut streams = StreamsClient::new(channel.clone());
        let subscribe = SubscribeRequest { stream: "chain".into(), ..Default::default() };
        let state = ReadStateRequest { plugin: "erc20_balances".into(), ..Default::default() };
        let number = firehose::single_block_request::BlockNumber { num: 1 };
        let reference = Some(firehose::single_block_request::Reference::BlockNumber(number));
        let fetch = firehose::SingleBlockRequest { reference, ..Default::default() };
        let mut fetcher = firehose::fetch_client::FetchClient::new(channel.clone());
        let mut blocks = firehose::stream_client::StreamClient::new(channel.clone());
        let mut endpoint = firehose::endpoint_info_client::EndpointInfoClient::new(channel.clone());
        let reads = [
            code(streams.subscribe(with_headers(subscribe, &headers)).await),
            code(streams.info(with_headers(InfoRequest { stream: "chain".into() }, &headers)).await),
            code(streams.read_state(with_headers(state, &headers)).await),
            code(blocks.blocks(with_headers(firehose::Request::default(), &headers)).await),
            code(fetcher.block(with_headers(fetch, &headers)).await),
            code(endpoint.info(with_headers(firehose::InfoRequest::default(), &headers)).await),
        ];
        let command = ExecuteRequest { command: r#"{"command":"status"}"#.into(), ..Default::default() };
        (reads, code(AdminClient::new(channel).execute(with_headers(command, &headers)).await))
    })
}

#[test]
fn each_scope_is_refused_where_it_does_not_belong() {
    let node = node_with_streams(&[]);
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "20"]);
    node.ok(&["plugin", "load", &plugin("erc20_balances")]);
    node.wait_for_block("chain", 20);
    assert_eq!(grpc_codes(&node, ""), ([Code::Ok; 6], Code::PermissionDenied), "loopback reads, and never administers");

    let (ok, denied, unknown) = (Code::Ok, Code::PermissionDenied, Code::Unauthenticated);
    let made = |name, rights: &[&str]| token(&node, name, rights);
    // Over HTTP: push to mine and to other, read each, and then the three overviews.
    for (token, http, reads, admin) in [
        (made("admin", &["--scope", "admin"]), [200, 200, 200, 200, 200], ok, ok),
        (made("read", &["--scope", "read"]), [403, 403, 200, 200, 200], ok, denied),
        (made("push", &["--scope", "push"]), [200, 200, 403, 403, 403], denied, denied),
        (made("mine", &["--scope", "read,push", "--stream", "mine"]), [200, 403, 200, 403, 403], denied, denied),
        (
            made("chain", &["--scope", "read", "--stream", "chain,erc20_balances"]),
            [403, 403, 403, 403, 403],
            ok,
            denied,
        ),
        ("weir_unknown".into(), [401; 5], unknown, unknown),
        (String::new(), [401; 5], unknown, unknown),
    ] {
        let ask = |request: reqwest::blocking::RequestBuilder| status(request.bearer_auth(&token));
        let read = |path: &str| ask(get(&node.http, path));
        let seen = [
            ask(push(&node.http, "mine", "{}")),
            ask(push(&node.http, "other", "{}")),
            read("/v1/streams/mine?follow=false"),
            read("/v1/streams/other?follow=false"),
            read("/metrics"),
        ];
        assert_eq!(seen, http, "{token}");
        assert_eq!([read("/v1/status"), read("/v1/plugins/erc20_balances")], [http[4]; 2], "{token}");
        assert_eq!(grpc_codes(&node, &token), ([reads; 6], admin), "{token}");
        assert_eq!(read("/healthz"), 200);
    }
    assert_eq!((node.data("mine").len(), node.data("other").len()), (3, 2));
}

#[test]
fn a_limited_token_lists_only_its_streams_and_gets_no_default_firehose_stream() {
    let node = node_with_streams(&["--firehose-stream", "chain"]);
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "5"]);
    let limited = token(&node, "two", &["--scope", "read", "--stream", "mine,later"]);
    let listed: serde_json::Value =
        get(&node.http, "/v1/streams").bearer_auth(&limited).send().unwrap().json().unwrap();
    assert_eq!(listed.as_array().unwrap().iter().map(|it| &it["name"]).collect::<Vec<_>>(), ["mine"]);
    block_on(async {
        let channel = Endpoint::from_shared(format!("http://{}", node.grpc)).unwrap().connect().await.unwrap();
        let bearer = format!("Bearer {limited}");
        let headers = [("authorization", &bearer[..])];
        let list = StreamsClient::new(channel.clone()).list(with_headers(ListRequest {}, &headers)).await.unwrap();
        assert_eq!(list.get_ref().streams.iter().map(|it| &it.name).collect::<Vec<_>>(), ["mine"]);
        let mut blocks = firehose::stream_client::StreamClient::new(channel);
        let outcome = blocks.blocks(with_headers(firehose::Request::default(), &headers)).await;
        assert_eq!(code(outcome), Code::PermissionDenied);
    });
    assert_has(&node.fails(&["token", "create", "x", "--scope", "admin", "--stream", "mine"]), &["cannot be limited"]);
}

#[test]
fn revoking_ends_open_reads_and_the_last_token_opens_nothing() {
    let mut node = node_with_streams(&[]);
    let secret = token(&node, "reader", &["--scope", "read"]);
    let response = get(&node.http, &format!("/v1/streams/mine?access_token={secret}")).send().unwrap();
    let mut open = events(response);
    assert_eq!(open.next().unwrap().1["type"], "schema");
    assert!(!node.ok(&["token", "list", "--json"]).contains(&secret));
    node.ok(&["token", "revoke", "reader"]);
    // Heartbeats would go on for ever.
    assert!(open.take(5).count() < 5);
    node.restart();
    assert_eq!(status(get(&node.http, "/v1/streams").bearer_auth(&secret)), 401);
    assert_eq!(status(get(&node.http, "/v1/streams")), 401);
    let holds = |bytes: Vec<u8>| bytes.windows(secret.len()).any(|window| window == secret.as_bytes());
    assert!(!files(&node.data_dir()).into_iter().any(|(path, _)| holds(std::fs::read(path).unwrap())));
    assert!(!node.log().contains(&secret));
}

#[test]
fn trusted_loopback_needs_no_token() {
    let node = node_with_streams(&["--trust-loopback"]);
    token(&node, "ci", &["--scope", "admin"]);
    assert_eq!(status(push(&node.http, "mine", "{}")), 200);
    assert_has(&node.fails(&["--node", &format!("http://{}", node.grpc), "status"]), &["scope `admin`"]);
}

#[test]
fn a_foreign_origin_or_host_can_neither_push_nor_read() {
    let node = node_with_streams(&["--allow-origin", "https://App.example/"]);
    let requests = || {
        let reads = ["/v1/streams/mine?follow=false", "/v1/streams", "/v1/status", "/metrics"];
        reads.map(|path| get(&node.http, path)).into_iter().chain([push(&node.http, "mine", "{}")])
    };
    for (name, value) in [
        ("origin", "https://elsewhere.example"),
        ("origin", "null"),
        ("origin", "http://127.0.0.1:1"),
        ("sec-fetch-site", "cross-site"),
        ("host", "elsewhere.example"),
    ] {
        requests().for_each(|request| assert_eq!(status(request.header(name, value)), 403, "{name}: {value}"));
    }
    assert!(node.data("mine").is_empty());
    for request in requests() {
        let response = request.header("origin", "https://app.example").send().unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["access-control-allow-origin"], "https://app.example");
    }
}

#[test]
fn a_public_address_needs_a_token_and_tls_and_then_takes_a_deploy() {
    let folder = TempDir::new().unwrap();
    let (data, at) = (folder.path().join("data"), |name: &str| folder.path().join(name));
    let (grpc, http) = (free_port(), free_port());
    let public = || {
        let mut command = weir(&data);
        command.args(["serve", "--grpc", &format!("0.0.0.0:{grpc}"), "--http", &format!("127.0.0.1:{http}")]);
        command
    };
    assert_has(&failure(&mut public()), &["has no token", "weir token create"]);
    assert_has(&failure(public().env("WEIR_ADMIN_TOKEN", "short")), &["24 or more"]);
    let secret = succeed(weir(&data).args(["token", "create", "ci", "--scope", "admin"]));
    assert_has(&failure(&mut public()), &["in the clear", "--tls-cert"]);

    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=weir-test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem";
    succeed(Command::new("openssl").args(request.split_whitespace()).current_dir(&folder));
    let swapped = failure(public().arg("--tls-cert").arg(at("cert.pem")).arg("--tls-key").arg(at("cert.pem")));
    assert_has(&swapped, &["cannot read a private key"]);
    let _node = serve(&data, public().arg("--tls-cert").arg(at("cert.pem")).arg("--tls-key").arg(at("key.pem")));

    let remote = |token: &str, args: &[&str]| {
        let mut command = weir(&at("elsewhere"));
        command.env("WEIR_NODE", format!("https://127.0.0.1:{grpc}")).env("WEIR_TOKEN", token);
        command.env("SSL_CERT_FILE", at("cert.pem")).args(args);
        command
    };
    succeed(&mut remote(&secret, &["source", "add", "chain", "demo:interval=0", "--to", "10"]));
    succeed(&mut remote(&secret, &["plugin", "load", &plugin("erc20_balances")]));
    let tail = succeed(&mut remote(&secret, &["stream", "tail", "erc20_balances", "--to-block", "10"]));
    assert_has(&tail, &["\"balances\""]);
    assert_has(&succeed(&mut remote(&secret, &["plugin", "state", "erc20_balances", "--json"])), &["\"key\""]);
    assert_has(&failure(&mut remote("", &["status"])), &["needs a token"]);
    assert_has(&failure(remote(&secret, &["status"]).env_remove("SSL_CERT_FILE")), &["certificate"]);
    assert!(!at("elsewhere").exists());

    let mut curl = Command::new("curl");
    curl.args(["-sSf", "--noproxy", "*", "--oauth2-bearer", secret.trim(), "--cacert"]).arg(at("cert.pem"));
    assert_has(&succeed(curl.arg(format!("https://127.0.0.1:{http}/metrics"))), &["weir_part_state"]);
}

#[test]
fn connections_and_requests_past_their_limits_are_refused() {
    let node = node_with_streams(&["--max-connections", "2"]);
    let large = push(&node.http, "mine", &" ".repeat(17 << 20)).send();
    // The node may close before the client has sent it all.
    assert!(large.map_or(true, |response| response.status() == 413));
    let metric = |line: &str| {
        wait_for(line, || get(&node.http, "/metrics").send().ok()?.text().ok().filter(|text| text.contains(line)))
    };
    let silent = [(); 2].map(|()| TcpStream::connect(&node.grpc).unwrap());
    metric("weir_connections{listener=\"grpc\"} 2");
    let _third = TcpStream::connect(&node.grpc).unwrap();
    metric("weir_connections_refused_total{listener=\"grpc\"} 1");
    // Connections that never ask for anything lose their place.
    for mut connection in silent {
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
    assert!(node.data("mine").is_empty());
}

#[test]
fn s4_a_replica_is_sent_its_own_token_and_no_other() {
    let (node, peer) = (Node::start(), node_with_streams(&[]));
    let secret = token(&peer, "reader", &["--scope", "read"]);
    let down = format!("127.0.0.1:{}", free_port());
    let spec = |token: &str, address: &str| format!("node:http://{token}{address}/mine");
    let keyed = format!("{secret}@");
    node.ok(&["source", "add", "own", &spec("another@", &down), &spec(&keyed, &peer.grpc)]);
    assert_has(
        &node.fails(&["source", "add", "lent", &spec(&keyed, &down), &spec("", &peer.grpc)]),
        &["needs a token"],
    );
    let bare = format!("node:{keyed}node.invalid/mine");
    assert_has(&node.fails(&["source", "add", "bare", &bare]), &["a token and no scheme"]);
}
