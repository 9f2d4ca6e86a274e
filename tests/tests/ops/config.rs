use std::fs;

use tempfile::TempDir;
use weir_tests::sinks::Receiver;
use weir_tests::{Node, assert_has, failure, plugin, wait_for, weir};

use crate::support::*;

/// A folder with `weir.toml` and the modules that it names.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        for name in ["erc20_transfers", "erc20_balances", "diamond"] {
            fs::copy(plugin(name), folder.path().join(name).with_extension("wasm")).unwrap();
        }
        Self(folder)
    }

    fn write(&self, content: &str) -> String {
        let path = self.0.path().join("weir.toml");
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }
}

/// Readers come before what they read, so that the order has to be worked out.
const GRAPH: &str = r#"
[sinks.out]
spec = "null"
input = "holders"

[plugins.holders]
module = "diamond.wasm"
inputs = { erc20_balances = "balances", erc20_transfers = "transfers" }

[plugins.transfers]
module = "erc20_transfers.wasm"
input = "chain"

[plugins.balances]
module = "erc20_balances.wasm"
input = "chain"

[sources.chain]
spec = "demo:interval=0"
to = 20
"#;

#[test]
fn apply_builds_a_graph_changes_only_what_changed_and_deletes_only_when_told() {
    let (node, project) = (Node::start(), Project::new());
    let file = project.write(GRAPH);
    assert_has(&node.ok(&["apply", &file, "--dry-run"]), &["+ add source `chain`", "+ add sink `out`", "dry run"]);
    assert_eq!(node.json(&["stream", "list"]), serde_json::json!([]));
    assert_eq!(node.json(&["apply", &file])["applied"], 5);
    let id = node.wait_for_block("holders", 20)["id"].clone();
    assert_has(&node.ok(&["apply", &file]), &["nothing to change"]);

    let changed =
        GRAPH.replace("to = 20", "to = 40").replace("[plugins.transfers]", "[plugins.transfers]\ntime_limit = 20_000");
    let plan = node.ok(&["apply", &project.write(&changed)]);
    assert_has(&plan, &["~ change source `chain`: to", "~ swap plugin `transfers`: limits", "made 2 changes"]);
    assert_eq!(node.wait_for_block("holders", 40)["id"], id);
    let versions = |name| node.json(&["plugin", "inspect", name])["versions"].as_array().unwrap().clone();
    assert_eq!((versions("transfers").len(), versions("balances").len()), (2, 1));
    // A key that is taken out goes back to its default.
    node.ok(&["apply", &project.write(&GRAPH.replace("to = 20", "to = 40"))]);
    assert_eq!(versions("transfers")[2]["limits"], versions("transfers")[0]["limits"]);

    let file = project.write("[sources.notes]\nspec = 'push'");
    assert_has(&node.ok(&["apply", &file]), &["keep plugin `holders`, which is not in the file", "made 1 change"]);
    assert_eq!(node.info("holders")["id"], id);
    assert_has(&node.ok(&["apply", &file, "--delete"]), &["- remove source `chain`", "made 5 changes"]);
    assert_eq!(node.json(&["stream", "list"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_change_that_no_swap_can_make_is_refused_and_then_replayed() {
    let project = Project::new();
    let with = |module: &str, from: u64| {
        let source = format!("[sources.chain]\nspec = 'demo:interval=0'\nfrom = {from}\nto = 20");
        project.write(&format!("{source}\n[plugins.p]\nmodule = '{module}.wasm'"))
    };
    let mut node = Node::start_with(&["--config", &with("erc20_transfers", 1)]);
    wait_for("the plugin", || node.json(&["plugin", "list"]).get(0).cloned());
    node.wait_for_block("p", 20);
    node.restart();
    assert_has(&node.fails(&["apply", &with("erc20_transfers", 2)]), &["first block cannot change"]);
    assert_has(&node.fails(&["apply", &with("erc20_balances", 1)]), &["weir.toml:5", "still running", "--replay"]);
    assert_has(&node.ok(&["apply", &with("erc20_balances", 1), "--replay"]), &["~ replay plugin `p`: module"]);
    assert_eq!(node.data("p")[0]["records"][0]["table"], "balances");
    assert_eq!(node.part("plugins", "p")["version"], 2);
}

#[test]
fn a_webhook_that_moves_is_sent_nothing_twice() {
    let (node, project, old, new) = (Node::start(), Project::new(), Receiver::start(), Receiver::start());
    for (n, receiver) in [&old, &new].into_iter().enumerate() {
        let sink = format!("input = 'notes'\nspec = 'webhook:{}'\nheaders = {{ x-team = 'a: b' }}", receiver.url());
        node.ok(&["apply", &project.write(&format!("[sources.notes]\nspec = 'push'\n[sinks.hook]\n{sink}"))]);
        assert_eq!(status(push(&node.http, "notes", &format!("{{\"n\":{n}}}"))), 200);
        wait_for("the delivery", || (node.part("sinks", "hook")["position"] == n + 1).then_some(()));
    }
    assert_eq!((old.distinct("notes").len(), new.distinct("notes").len()), (1, 1));
    assert_eq!(new.requests()[0].header("x-team"), "a: b");
}

#[test]
fn a_file_saved_another_way_means_the_same() {
    let (node, project) = (Node::start(), Project::new());
    let address = "0x00000000000000000000000000000000000000aB";
    let clean = format!(
        "[sources.chain]\nspec = \"demo:interval=0\"\nto = 1000\n[plugins.p]\nmodule = \"erc20_transfers.wasm\"\n\
         time-limit = 5000\nparam = [\"tokens={address}\"]\n"
    );
    node.ok(&["apply", &project.write(&clean)]);
    node.ok(&["source", "pause", "chain"]);
    for variant in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("1000", "\"1,000\"").replace("time-limit = 5000", "time_limit = 5_000"),
        clean.replace("spec = \"demo:interval=0\"", "specs = ['demo:interval=0']").replace("1000", "0x3e8"),
        clean.replace(&format!("param = [\"tokens={address}\"]"), &format!("params.tokens = [{address}]")),
    ] {
        assert_has(&node.ok(&["apply", &project.write(&variant)]), &["nothing to change"]);
    }
}

#[test]
fn a_mistake_gets_its_line_and_a_suggestion_and_changes_nothing() {
    let (node, project) = (Node::start(), Project::new());
    for (rest, expected) in [
        ("[sink.out]", ["weir.toml:3", "did you mean `sinks`?"]),
        ("form = 5", ["weir.toml:3: a source has no key `form`", "did you mean `from`?"]),
        ("\ndetail = 'log'", ["weir.toml:4", "did you mean `logs`?"]),
        ("to = 1.5", ["weir.toml:3", "not a block number"]),
        ("to = [1]", ["weir.toml:3", "wrong type"]),
        ("confirmations = 1\nfinality-depth = 2", ["weir.toml:4", "only one of"]),
        ("rpc-rate = 1\nrpc_rate = 2", ["weir.toml:4", "given twice"]),
        ("[sinks.out]\nspec = null-sink", ["weir.toml:4", "in quotes"]),
        ("[sinks.out]\nspec = 'null'", ["weir.toml:3", "has no `input`"]),
        ("[sinks.out]\nspec = 'null'\ninput = 'chian'", ["weir.toml:5", "did you mean `chain`?"]),
        ("[sinks.out]\nspec = 'null'\ninput = 'chain.'", ["weir.toml:5", "did you mean `chain`?"]),
        ("[sinks.out]\nfinal-only = 'no'", ["weir.toml:4", "true or false"]),
        ("[[sinks]]\nname = 'out'", ["weir.toml:3", "[sinks.NAME]"]),
        ("[plugins.p]\nmodule = 'missing.wasm'", ["weir.toml:4", "missing.wasm"]),
        ("[plugins.chain]\nmodule = 'diamond.wasm'", ["weir.toml:3", "both called"]),
        ("[plugins.p]\nmodule = 'diamond.wasm'\ninput = 'p'", ["weir.toml:5", "circle"]),
    ] {
        let file = project.write(&format!("[sources.chain]\nspec = 'demo'\n{rest}"));
        assert_has(&node.fails(&["apply", &file]), &expected);
    }
    assert_eq!(node.json(&["stream", "list"]), serde_json::json!([]));
    assert_has(&node.fails(&["apply", &project.write(""), "--delete"]), &["declares nothing"]);
    let unused = project.0.path().join("data");
    assert_has(&failure(weir(&unused).args(["serve", "--config", &project.write("[x]")])), &["weir.toml:1"]);
    assert!(!unused.exists());
}

#[test]
fn a_plugins_calls_follow_its_source_to_a_new_endpoint() {
    use weir_tests::rpc::{Chain, Proxy};

    let (node, [old, new]) = (Node::start(), [3, 6].map(|head| Proxy::start(Chain::new(head))));
    node.ok(&["source", "add", "chain", &old.spec()]);
    node.ok(&["plugin", "load", &plugin("test_subject"), "--param=mode=calls", "--param=size=1", "--allow=eth-call"]);
    node.wait_for_block("subject", 3);
    let (made, file) = (old.calls("eth_call").len(), node.data_dir().with_file_name("weir.toml"));
    std::fs::write(&file, format!("[sources.chain]\nspec = '{}'", new.spec())).unwrap();
    node.ok(&["apply", file.to_str().unwrap()]);
    node.wait_for_block("subject", 6);
    assert_eq!((old.calls("eth_call").len(), new.calls("eth_call").len()), (made, 3));
}
