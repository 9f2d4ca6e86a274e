use std::process::Command;

use weir_tests::{Node, checkout, plugin, succeed, tool};

use crate::support::*;

const MARKUP: &str = "<img src=x onerror=window.injected=1><script>window.injected=1</script>";

/// Runs one scenario of `browser.mjs` in Chromium.
fn browse(node: &Node, scenario: &str, argument: &str) {
    let Some(playwright) = tool("playwright-core") else { return };
    let mut command = Command::new("node");
    command.arg(checkout().join("tests/tests/ops/browser.mjs")).arg(playwright);
    succeed(command.args([scenario, &format!("http://{}", node.http), argument]));
}

#[test]
fn the_dashboard_shows_the_graph_and_reorgs_and_markup_as_text() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=200ms,reorgs=3"]);
    node.ok(&["source", "add", "actions", "push"]);
    node.ok(&["plugin", "load", &plugin("user_activity"), "--input", "chain", "--input", "actions"]);
    node.ok(&["sink", "add", "out", "null", "--input", "user_activity"]);
    // The plugin logs the type that it does not know.
    let event = format!(r#"{{"type":"{MARKUP}","large":12345678901234567890123}}"#);
    assert_eq!(status(push(&node.http, "actions", &event)), 200);
    browse(&node, "dashboard", MARKUP);
}

#[test]
fn the_dashboard_asks_for_a_token() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo"]);
    browse(&node, "login", &token(&node, "viewer", &["--scope", "read"]));
}

#[test]
fn a_page_elsewhere_can_neither_push_nor_read_unless_it_is_allowed() {
    let port = weir_tests::free_port().to_string();
    let node = Node::start_with(&["--allow-origin", &format!("http://localhost:{port}")]);
    node.ok(&["source", "add", "notes", "push"]);
    assert_eq!(status(push(&node.http, "notes", r#"{"from":"the test"}"#)), 200);
    browse(&node, "elsewhere", &port);
    let senders: Vec<_> = node.data("notes").iter().map(|it| it["records"][0]["row"]["from"].clone()).collect();
    assert_eq!(senders, ["the test", "localhost"]);
}
