//! Every example in the docs on writing plugins, built and run.

use serde_json::{Value, json};
use weir_tests::sdk::Desk;
use weir_tests::{assert_has, json_lines, plugin, succeed};

use crate::manual::examples;
use crate::{DEMO, LANGUAGES, line_of};

fn snapshot(desk: &Desk, project: &str) -> Vec<Value> {
    desk.ok(&["plugin", "test", project]);
    json_lines(&desk.read(&format!("{project}/fixtures/snapshot.jsonl")))
}

fn is_watchlist(source: &str) -> bool {
    source.contains("\"accounts\"") || source.contains("accounts:")
}

#[test]
fn the_rust_examples_give_rows() {
    let desk = Desk::new("guide_rust");
    let mut sources = [examples("plugins.md", "rust"), examples("plugin-testing.md", "rust")].concat();
    sources.retain(|source| !is_watchlist(source));
    assert_eq!(sources.len(), 4);
    for (number, source) in sources.iter().enumerate() {
        let name = format!("guide{number}");
        desk.create(&name, "rust", &[]);
        desk.write(&format!("{name}/src/lib.rs"), source);
        assert!(snapshot(&desk, &name).len() >= 20, "{source}");
        if source.contains("#[test]") {
            assert_has(&succeed(&mut desk.cargo(&name, &["test"])), &["1 passed"]);
        }
    }
}

#[test]
fn a_lone_script_is_built_and_run_in_one_step() {
    let desk = Desk::new("guide_script");
    desk.write("transform.ts", &examples("scripts.md", "js")[0]);
    let plain = |record: &Value| {
        let row = &record["row"];
        let row = json!({"token": row["token"], "from": row["from"], "to": row["to"], "value": row["value"]});
        json!({"table": "rows", "op": "insert", "row": row})
    };
    let expected: Vec<Value> = desk.records(&plugin("erc20_transfers"), DEMO, 10).iter().map(plain).collect();
    assert_eq!(desk.records("transform.ts", DEMO, 10), expected);
}

#[test]
fn the_watchlist_gives_the_same_rows_and_notices_in_each_language_and_exceptions_say_where() {
    let desk = Desk::new("guide_watchlist");
    let transfers = desk.records(&plugin("erc20_transfers"), DEMO, 20);
    let account = &transfers.last().unwrap()["row"]["to"];
    let is_paid = |record: &&Value| record["row"]["to"] == *account && record["row"]["block_number"] != 1;
    let paid: Vec<&Value> = transfers.iter().filter(is_paid).map(|record| &record["row"]).collect();

    let snapshots = LANGUAGES.map(|(language, file)| {
        let name = format!("watchlist_{language}");
        let page = if language == "rust" { "plugins.md" } else { "scripts.md" };
        let source = examples(page, language).into_iter().find(|source| is_watchlist(source)).unwrap();
        desk.create(&name, language, &[]);
        desk.write(&format!("{name}/{file}"), &source);
        desk.write(
            &format!("{name}/fixtures/accounts.jsonl"),
            json!({"account": account, "label": "café"}).to_string(),
        );
        if language != "rust" {
            let line = format!("at {file}:{}", line_of(&source, "batch.params"));
            let block = format!("block {}", paid[0]["block_number"]);
            let log =
                format!("in log {} of transaction {}", paid[0]["log_index"], paid[0]["tx_hash"].as_str().unwrap());
            assert_has(
                &desk.fails(&["plugin", "test", &name, "--param", "minimum=many"]),
                &["Error: ", &line, &block, &log],
            );
        }
        snapshot(&desk, &name)
    });
    for kind in ["record", "notice"] {
        let values: Vec<&Value> = snapshots[0].iter().filter_map(|line| line[kind]["row"].get("value")).collect();
        assert_eq!(values, paid.iter().map(|row| &row["value"]).collect::<Vec<_>>(), "{kind}");
    }
    assert_eq!(snapshots[0], snapshots[1]);
    assert_eq!(snapshots[0], snapshots[2]);
}
