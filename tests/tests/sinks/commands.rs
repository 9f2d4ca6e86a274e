//! The sinks as a user meets them: `weir run --sink` and `weir sink`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use tempfile::TempDir;
use weir_tests::rpc::{Chain, Proxy};
use weir_tests::sinks::{Postgres, Readers, Receiver, Reply, Workload};
use weir_tests::{Node, Process, Replay, assert_has, plugin, succeed, wait_for, weir};

#[test]
fn recorded_blocks_give_the_right_answers_in_postgres_duckdb_and_pyarrow() {
    let (Some(server), Some(readers), Some(replay)) = (Postgres::start(), Readers::find(), Replay::start(100)) else {
        return;
    };
    let (folder, expected) = (TempDir::new().unwrap(), Replay::expect(24).unwrap());
    let run = |module: &str, sink: &str| {
        // The second run resumes from the destination's cursor.
        for last in ["10", "24"] {
            let args =
                ["run", &plugin(module), "--source", &replay.spec(), "--from", "1", "--to", last, "--sink", sink];
            succeed(weir(&folder.path().join("data")).args(args).current_dir(folder.path()));
        }
    };
    for workload in Workload::ALL {
        run(
            workload.plugin(),
            &if workload == Workload::Parquet { "parquet:out".into() } else { server.url("postgres") },
        );
        for (name, found) in workload.summarize(&server, &readers, folder.path()) {
            assert_eq!(found, expected[name], "{name} of {}", workload.name());
        }
    }
    run("erc20_transfers", "parquet:erc20");
    let expected = format!("{}|{}", expected["transfers"], expected["value_sum"].as_str().unwrap());
    let query = "SELECT count(*), sum(value::BIGNUM) FROM 'erc20/transfers/*.parquet'";
    assert_eq!(readers.sql(folder.path(), &[query]), expected);
    let code = "v = pq.read_table('erc20/transfers')['value'].to_pylist(); print(len(v), sum(map(int, v)), sep='|')";
    assert_eq!(readers.python(folder.path(), code), expected);
}

#[test]
fn a_run_goes_on_where_it_was_after_its_passwords_change() {
    let Some(server) = Postgres::start() else { return };
    let (folder, receiver, chain) = (TempDir::new().unwrap(), Receiver::start(), Proxy::start(Chain::new(100)));
    let with =
        |url: &str, password: &str| url.replace("postgres@", "").replace("//", &format!("//postgres:{password}@"));
    let mut sent = None;
    for sink in [server.url("postgres"), format!("webhook:{}", receiver.url())] {
        for (password, last) in [("old", "3"), ("new", "7")] {
            let (source, sink) = (with(&chain.spec(), password), with(&sink, password));
            succeed(weir(folder.path()).args([
                "run",
                &plugin("logs"),
                "--source",
                &source,
                "--to",
                last,
                "--sink",
                &sink,
            ]));
        }
        // The runs into the second sink find all blocks stored, and may end before any request.
        sent = sent.or(chain.header("authorization"));
    }
    assert_eq!((&*server.sql("postgres", "SELECT count(*) FROM logs"), receiver.requests().len()), ("12", 12));
    assert_eq!(sent.unwrap(), "Basic cG9zdGdyZXM6bmV3", "the new password is the one sent");
}

#[test]
fn a_failing_sink_holds_back_nothing_and_the_commands_manage_it() {
    let Some(server) = Postgres::start() else { return };
    let (node, receiver) = (Node::start(), Receiver::start());
    let url = server.url("postgres").replace("postgres@", "postgres:SECRET@");
    receiver.script(&[Reply::Status(410)]);
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "30"]);
    node.ok(&["plugin", "load", &plugin("erc20_transfers"), "--name", "transfers"]);
    node.ok(&["sink", "add", "hook", &format!("function:{}", receiver.url()), "--input", "transfers"]);
    node.ok(&["sink", "add", "db", &url, "--input", "transfers"]);
    let wait_for_end = |name: &str| wait_for("block 30", || (node.part("sinks", name)["block"] == 30).then_some(()));
    node.wait_for_state("sinks", "hook", "halted");
    wait_for_end("db");
    let shown = [node.ok(&["status"]), node.ok(&["sink", "list"]), node.ok(&["status", "--json"])];
    assert_has(&shown[0], &["410 Gone", "weir sink resume"]);
    assert!(!shown.concat().contains("SECRET") && !node.log().contains("SECRET"));
    node.ok(&["sink", "resume", "hook"]);
    wait_for_end("hook");

    let count = || server.sql("postgres", "SELECT count(*) FROM transfers");
    let rows = count();
    assert_has(&node.fails(&["sink", "add", "again", &url, "--input", "transfers"]), &["has a writer, the sink `db`"]);
    node.ok(&["sink", "pause", "db"]);
    node.ok(&["sink", "reset", "db"]);
    assert_eq!(count(), "0");
    node.ok(&["sink", "resume", "db"]);
    wait_for_end("db");
    node.ok(&["sink", "remove", "db"]);
    assert_eq!(count(), rows);
    node.ok(&["sink", "add", "again", &url, "--input", "transfers"]);
    wait_for_end("again");
    assert_eq!(count(), rows);
}

#[test]
fn pushed_json_and_whole_blocks_reach_their_sinks() {
    let (Some(server), Some(readers)) = (Postgres::start(), Readers::find()) else { return };
    let (node, receiver, folder) = (Node::start(), Receiver::start(), TempDir::new().unwrap());
    node.ok(&["source", "add", "actions", "push"]);
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "5"]);
    node.ok(&["sink", "add", "blocks", &server.url("postgres"), "--input", "chain"]);
    node.ok(&["sink", "add", "db", &server.url("postgres"), "--input", "actions", "--table", "docs"]);
    node.ok(&["sink", "add", "hook", &format!("webhook:{}", receiver.url()), "--input", "actions"]);
    // The folder is relative to the client, not to the node.
    let files =
        ["sink", "add", "files", "parquet:out", "--input", "actions", "--table", "docs", "--flush-seconds", "0"];
    succeed(node.command(&files).current_dir(folder.path()));
    for (position, body) in [(1, r#"[{"n":1},{"n":2}]"#), (2, r#"{"n":3}"#)] {
        let push = reqwest::blocking::Client::new().post(format!("http://{}/v1/streams/actions", node.http));
        push.header("content-type", "application/json").body(body).send().unwrap().error_for_status().unwrap();
        let is_there = |name: &&str| node.part("sinks", name)["position"] == position;
        wait_for("the sinks", || ["db", "hook", "files"].iter().all(is_there).then_some(()));
    }
    assert_eq!(server.sql("postgres", "SELECT _cursor, data->'n' FROM docs ORDER BY 2"), "0|1\n0|2\n1|3");
    assert_eq!(
        readers.sql(folder.path(), &["SELECT _cursor, n FROM 'out/docs/*.parquet' ORDER BY n"]),
        "0|1\n0|2\n1|3"
    );
    assert_eq!(crate::parquet::ranges(&folder.path().join("out/docs")), [(0, 0), (1, 1)]);
    let bodies: Vec<_> = receiver.distinct("actions").into_iter().map(|request| request.body).collect();
    assert_eq!(bodies, [r#"{"n":1}"#, r#"{"n":2}"#, r#"{"n":3}"#]);
    wait_for("block 5", || (node.part("sinks", "blocks")["block"] == 5).then_some(()));
    assert_eq!(server.sql("postgres", "SELECT count(*) FROM blocks WHERE position(hash IN payload) > 0"), "6");
}

#[test]
fn a_closed_pipe_ends_a_run_quietly() {
    let folder = TempDir::new().unwrap();
    let mut command = weir(folder.path());
    command.args(["run", &plugin("erc20_transfers"), "--source", "demo:interval=10ms"]);
    let mut run = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let first = BufReader::new(run.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(first.starts_with(r#"{"type":"schema""#), "{first}");
    assert!(wait_for("the run to end", || run.0.try_wait().unwrap()).success());
    let mut errors = String::new();
    run.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    assert!(!errors.contains("error") && !errors.contains("pipe"), "{errors}");
}

#[test]
fn a_terminal_gets_a_table_with_its_reorgs() {
    let folder = TempDir::new().unwrap();
    let program = weir(folder.path());
    let mut terminal = Command::new("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(program.get_program());
    terminal.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("NO_COLOR", "1");
    terminal.args(["run", &plugin("erc20_balances"), "--source", "demo:interval=20ms,reorgs=2", "--to", "40"]);
    let shown = succeed(terminal.stdin(Stdio::null()));
    let lines: Vec<Vec<&str>> = shown.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(lines.contains(&vec!["block", "token", "holder", "balance"]), "{shown}");
    assert!(lines.iter().any(|cells| matches!(cells[..], ["40", token, _, _] if token.contains('…'))), "{shown}");
    assert_has(&shown, &["<< reorg: all after block"]);
}
