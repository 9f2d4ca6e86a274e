//! The commands in the README and the docs. All are parsed, and those that need nothing from outside are run.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use weir_tests::rpc::{Chain, Proxy};
use weir_tests::sdk::Desk;
use weir_tests::sinks::Postgres;
use weir_tests::{Node, Process, assert_has, checkout, plugin, shared, succeed, tool, wait_for, weir};

fn page(name: &str) -> String {
    fs::read_to_string(checkout().join(if name == "README.md" { "." } else { "docs" }).join(name)).unwrap()
}

fn pages() -> impl Iterator<Item = String> {
    let names = fs::read_dir(checkout().join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    names.flat_map(|name| name.into_string()).filter(|name| name.ends_with(".md")).chain(["README.md".into()])
}

pub fn examples(name: &str, language: &str) -> Vec<String> {
    let text = page(name);
    let blocks = text.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(&format!("{language}\n"))).map(String::from).collect()
}

fn commands(name: &str) -> Vec<String> {
    let (scripts, sessions) = (examples(name, "sh").concat().replace("\\\n", ""), examples(name, "console").concat());
    scripts.lines().chain(sessions.lines().filter_map(|line| line.strip_prefix("$ "))).map(String::from).collect()
}

#[test]
fn every_command_in_the_docs_is_one_that_weir_takes() {
    let mut parsed = 0;
    for (name, line) in pages().flat_map(|name| commands(&name).into_iter().map(move |line| (name.clone(), line))) {
        let words = shell_words::split(line.trim_start_matches("sudo -u weir ")).unwrap_or_default();
        let words = words.iter().skip_while(|word| word.contains('='));
        let words: Vec<_> = words.take_while(|word| !word.starts_with(['&', '|', '>', ';'])).collect();
        if words.first().is_some_and(|word| *word == "weir") {
            weir_node::grammar().try_get_matches_from(words).unwrap_or_else(|error| panic!("{name}: {line}\n{error}"));
            parsed += 1;
        }
    }
    assert!(parsed > 30, "{parsed}");
}

fn has_flag(command: &clap::Command, flag: &str) -> bool {
    command.get_arguments().any(|argument| argument.get_long() == Some(flag))
        || command.get_subcommands().any(|command| has_flag(command, flag))
}

#[test]
fn every_command_and_flag_that_the_text_names_exists() {
    let mut root = weir_node::grammar();
    root.build();
    for name in pages() {
        let prose: String = page(&name).split("```").step_by(2).collect();
        let names_other_programs = ["development.md", "migrating.md", "performance.md"].contains(&&*name);
        let is_weirs = |span: &&str| span.starts_with("weir ") || (span.starts_with("--") && !names_other_programs);
        for span in prose.split('`').skip(1).step_by(2).filter(is_weirs) {
            let mut command = &root;
            for word in span.trim_start_matches("weir ").split_whitespace() {
                if let Some(flag) = word.strip_prefix("--").and_then(|flag| flag.split('=').next()) {
                    assert!(flag.is_empty() || has_flag(command, flag), "{name}: `{span}`");
                } else if span.starts_with("weir ") && command.has_subcommands() && word.starts_with(char::is_lowercase)
                {
                    command = command.find_subcommand(word).unwrap_or_else(|| panic!("{name}: `{span}`"));
                }
            }
        }
    }
}

/// Runs a page's commands as they are written, but with each place in them replaced by one on this machine.
struct Reader {
    desk: Desk,
    node: Node,
    chain: Proxy<Chain>,
    places: Vec<(&'static str, String)>,
}

impl Reader {
    fn new(name: &str) -> Self {
        let (desk, node, chain) = (Desk::new(name), Node::start(), Proxy::start(Chain::new(18_001_100)));
        for name in ["erc20_transfers", "erc20_balances"] {
            desk.write(&format!("{name}.wasm"), fs::read(plugin(name)).unwrap());
        }
        let places = vec![
            ("target/plugins/", String::new()),
            (" /backups/", " ".into()),
            (" /var/lib/weir/", " ".into()),
            (":/data/", ":".into()),
            ("http://indexer-1:7171", format!("http://{}", node.grpc)),
            ("http://indexer-2:7171", format!("http://{}", node.grpc)),
            ("127.0.0.1:7171", node.grpc.clone()),
            ("127.0.0.1:7172", node.http.clone()),
            ("https://eth.example/v2", chain.url.clone()),
        ];
        Self { desk, node, chain, places }
    }

    /// The page's first command that starts so. `run` has the desk's data folder, and the rest the node's.
    #[track_caller]
    fn command(&self, name: &str, start: &str) -> Command {
        let line = commands(name).into_iter().find(|line| line.starts_with(start));
        let line = line.unwrap_or_else(|| panic!("{name} has no `{start}`"));
        let line = self.places.iter().fold(line, |line, (written, local)| line.replace(written, local));
        let is_local = |url: &str| url.trim_start_matches("postgres@").starts_with("127.0.0.1:");
        assert!(line.split("://").skip(1).all(is_local), "{line} leaves this machine");
        let weir = if start.starts_with("weir run") { self.desk.weir(&[]) } else { self.node.command(&[]) };
        let (program, rest) = line.split_once(' ').unwrap();
        let mut command = Command::new("bash");
        command.args(["-c", &format!(r#"exec "$0" {rest}"#)]).current_dir(&self.desk.0).stdin(Stdio::null());
        match program {
            "weir" => command.arg(weir.get_program()),
            "grpcurl" => command.arg(weir_tests::tools_dir().join("bin/grpcurl")),
            other => command.arg(other),
        };
        command.envs(weir.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (rpc, grpc) = (&*self.chain.url, &*self.node.grpc);
        command.envs([("RPC_URL", rpc), ("RPC", rpc), ("KEY", "key"), ("GRPC_ADDRESS", grpc), ("no_proxy", "*")]);
        command
    }

    #[track_caller]
    fn run(&self, name: &str, start: &str) -> String {
        succeed(&mut self.command(name, start))
    }

    /// For a command that never ends.
    #[track_caller]
    fn run_until(&self, name: &str, start: &str, printed: &str) {
        let mut process = Process::spawn(self.command(name, start).stdout(Stdio::piped()).stderr(Stdio::null()));
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains(printed)), "`{start}` ended without `{printed}`");
    }
}

#[test]
fn the_commands_for_one_job_work() {
    let (Some(server), mut reader) = (Postgres::start(), Reader::new("manual_jobs")) else { return };
    reader.places.push(("postgres://localhost/chain", server.url("postgres")));
    let job = Process::spawn(&mut reader.command("README.md", "weir run"));
    let has_rows = || {
        let is_made = server.sql("postgres", "SELECT to_regclass('transfers')") == "transfers";
        is_made && server.sql("postgres", "SELECT count(*) FROM transfers") == "1500"
    };
    wait_for("a thousand blocks of rows", || has_rows().then_some(()));
    assert!(job.terminate().success());

    reader.run("commands.md", "weir run");
    assert!(reader.desk.0.join("out/transfers/000018000000-000018001000.parquet").exists());
    assert_has(&reader.run("sources.md", "weir run erc20_transfers"), &[r#""number":18000999"#]);
    reader.run_until("sources.md", "weir run erc20_balances", r#""table":"balances""#);
}

#[test]
fn the_commands_for_a_node_work() {
    let (Some(_), mut reader) = (tool("grpcurl"), Reader::new("manual_node")) else { return };
    // The node would expand it, and was started without it.
    reader.places.push(("${RPC_URL}", reader.chain.url.clone()));
    reader.run("README.md", "weir source add");
    reader.run("README.md", "weir plugin load");
    reader.node.ok(&["plugin", "load", &plugin("erc20_transfers")]);
    reader.chain.with(|chain| chain.head += 3);
    reader.run_until("README.md", "weir stream tail", r#""table":"balances""#);
    reader.run_until("events.md", "curl", r#""table":"transfers""#);
    reader.run_until("protocol.md", "grpcurl", r#"\"table\":\"transfers\""#);
    reader.run_until("firehose.md", "grpcurl", "STEP_NEW");
    reader.run_until("filters.md", "weir stream tail", "heartbeat");
    reader.node.ok(&["plugin", "remove", "erc20_balances"]);
    reader.run("running-plugins.md", "weir plugin load");
    reader.run("protocol.md", "weir source add");
    reader.node.wait_for_block("transfers", 18_001_103);
    reader.run("sinks.md", "weir sink add lake");
    reader.run("push.md", "weir source add");
    assert_has(&reader.run("push.md", "curl"), &[examples("push.md", "json")[0].trim()]);

    for start in ["weir backup", "weir --data-dir", "weir verify"] {
        reader.run("operations.md", start);
    }
    assert_has(&succeed(weir(&reader.desk.0.join("data")).args(["stream", "list"])), &["actions"]);
    for start in ["weir token create ci", "weir token create app"] {
        assert!(reader.run("access.md", start).starts_with("weir_"));
    }
    assert!(reader.node.stop().success());
}

#[test]
fn the_example_of_a_configuration_is_applied() {
    let Some(server) = Postgres::start() else { return };
    let reader = Reader::new("manual_config");
    let written = "postgres://weir:${DB_PASSWORD}@localhost/indexer";
    let example = &examples("configuration.md", "toml")[0];
    assert_has(example, &[written]);
    let example = example.replace(written, &server.url("postgres")).replace("${RPC_URL}", &reader.chain.url);
    reader.desk.write("weir.toml", example.replace("plugins/", ""));
    assert_has(&reader.run("configuration.md", "weir apply"), &["+ add sink `db`"]);
    wait_for("the sink", || (reader.node.part("sinks", "db")["block"] == 18_001_100).then_some(()));
}

#[test]
fn the_commands_that_make_a_plugin_work() {
    let Some(abi) = shared("data/abi/uniswap_v3_pool.json") else { return };
    let reader = Reader::new("manual_plugin");
    reader.desk.write("UniswapV3Pool.json", fs::read(abi).unwrap());
    reader.run("plugins.md", "weir plugin new");
    assert_has(&reader.desk.read("pool/src/lib.rs"), &["Swap"]);
    reader.run("scripts.md", "weir plugin new");
    reader.run("scripts.md", "weir plugin test");
    reader.run_until("scripts.md", "weir run transfers", r#""table":"transfers""#);
    let project = reader.desk.0.join("transfers");
    succeed(reader.command("plugin-testing.md", "weir plugin record --source").current_dir(&project));
    assert!(Path::read_dir(&project.join("fixtures")).unwrap().count() > 1);
}
