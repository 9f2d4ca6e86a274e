//! The graphs in the Kubernetes manifests, on the real binary.

use std::fs;

use tempfile::TempDir;
use weir_tests::cluster::Worker;
use weir_tests::rpc::{Proxy, Reply};
use weir_tests::sinks::Nats;
use weir_tests::{Node, checkout, succeed, wait_for, weir};

use crate::{chain, wait_for_archive};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

fn is_ready(node: &Node) -> bool {
    reqwest::blocking::get(format!("http://{}/readyz", node.http)).unwrap().status() == 200
}

#[test]
fn a_writer_and_a_reader_start_from_the_manifests_graphs_with_a_read_token_alone() {
    let Some(nats) = Nats::start() else { return };
    let (folder, rpc) = (TempDir::new().unwrap(), Proxy::start(chain(1200)));
    let manifest = fs::read_to_string(checkout().join("packaging/kubernetes/config.yaml")).unwrap();
    let (writer_graph, reader_graph) =
        manifest.split_once("writer.toml: |").unwrap().1.split_once("reader.toml: |").unwrap();
    let start = |name: &str, graph: &str| {
        let (archive, file) = (folder.path().join("archive").display().to_string(), folder.path().join(name));
        fs::write(&file, graph).unwrap();
        let variables = vec![
            ("ARCHIVE", archive),
            ("QUEUE", nats.url()),
            ("RPC_URL", rpc.url.clone()),
            ("WEIR_READ_TOKEN", TOKEN.into()),
        ];
        Node::start_in(variables, &["--archive", "${ARCHIVE}", "--config", file.to_str().unwrap()])
    };
    rpc.on_request(|_, _| Some(Reply::new(429, "")));
    let writer = start("writer.toml", writer_graph);
    assert!(!is_ready(&writer), "it has no stream yet");
    rpc.on_request(|_, _| None);
    wait_for("the writer to be ready", || is_ready(&writer).then_some(()));
    let _worker = Worker::start_in(
        &nats.url(),
        vec![("ARCHIVE", folder.path().join("archive").display().to_string()), ("RPC_URL", rpc.url.clone())],
    );
    wait_for_archive(&writer, "eth", 1099);

    let graph = reader_graph.replace("weir-writer-0.weir-writer:7171", "127.0.0.1:1");
    let reader = start("reader.toml", &graph.replace("weir-writer-1.weir-writer:7171", &writer.grpc));
    wait_for("the reader to be ready", || is_ready(&reader).then_some(()));
    assert_eq!(reader.wait_for_block("eth", 1200)["digest"], writer.wait_for_block("eth", 1200)["digest"]);
    assert!(reader.log().contains("from the archive") && !reader.log().contains(TOKEN));

    let remote = |args: &[&str]| {
        let mut command = weir(folder.path());
        command.env("WEIR_NODE", format!("http://{}", reader.grpc)).env("WEIR_TOKEN", TOKEN).args(args);
        command
    };
    assert!(
        succeed(&mut remote(&["stream", "tail", "eth", "--from", "1200", "--no-follow", "--json"]))
            .contains(r#""number":1200"#)
    );
    let refusal = remote(&["source", "pause", "eth"]).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("the scope `admin`"));
}
