//! The same plugin in each language.

use std::fs;

use serde_json::json;
use weir_tests::sdk::{Desk, records_of, script};
use weir_tests::{Node, Replay, assert_has, json_lines, plugin, succeed, wait_for};

use crate::{DEMO, line_of};

fn a_new_project_builds_tests_and_gives_the_rust_rows(language: &str) -> Desk {
    let (desk, name) = (Desk::new(&format!("new_{language}")), "my-first");
    desk.create(name, language, &[]);
    let inside = |args: &[&str]| succeed(desk.weir(args).current_dir(desk.0.join(name)));
    let module = inside(&["plugin", "build"]);
    let bytes = fs::read(module.trim()).unwrap();
    assert_has(
        &inside(&["plugin", "test"]),
        &["restarting changes nothing", "a fork changes nothing", "wrote the snapshot"],
    );
    assert_has(&inside(&["plugin", "test"]), &["equals the snapshot"]);
    assert_has(&desk.ok(&["plugin", "inspect", module.trim()]), &["my_first", "chain", "transfers", "log_index"]);
    assert!(fs::read(inside(&["plugin", "build"]).trim()).unwrap() == bytes, "unchanged sources gave another module");

    if let Some(chain) = Replay::start(100) {
        let rows = desk.records(name, &chain.spec(), 8);
        assert_eq!(rows.len(), Replay::expect(8).unwrap()["transfers"]);
        assert!(rows == desk.records(&plugin("erc20_transfers"), &chain.spec(), 8));
    }
    desk
}

#[test]
fn a_new_rust_project_works() {
    let desk = a_new_project_builds_tests_and_gives_the_rust_rows("rust");
    assert_has(&succeed(&mut desk.cargo("my-first", &["test"])), &["1 passed"]);
}

#[test]
fn a_new_typescript_project_works() {
    a_new_project_builds_tests_and_gives_the_rust_rows("ts");
}

#[test]
fn a_new_python_project_works() {
    a_new_project_builds_tests_and_gives_the_rust_rows("python");
}

#[test]
fn a_running_rust_plugin_is_swapped_for_the_typescript_one_with_its_state() {
    let (node, rust) = (Node::start(), plugin("erc20_balances"));
    node.ok(&["source", "add", "eth", "demo:interval=100ms"]);
    node.ok(&["plugin", "load", &rust, "--name", "swapped"]);
    node.wait_for_block("swapped", 5);
    node.ok(&["plugin", "load", &script("erc20_balances.ts"), "--name", "swapped"]);
    let swapped = wait_for("the swap", || Some(node.part("plugins", "swapped")).filter(|part| part["version"] == 2));
    let last = (swapped["block"].as_u64().unwrap() + 20).to_string();

    node.ok(&["plugin", "load", &rust, "--name", "plain"]);
    let [swapped, plain] = ["swapped", "plain"]
        .map(|name| records_of(&json_lines(&node.ok(&["stream", "tail", name, "--final-only", "--to-block", &last]))));
    assert!(swapped.len() > 25 && swapped == plain);
}

#[test]
fn a_rust_panic_names_its_line_block_transaction_and_log() {
    let desk = Desk::new("panic");
    desk.create("panics", "rust", &[]);
    let check = "assert!(log.block().number() < 3, \"too late\");";
    let source = desk.read("panics/src/lib.rs").replace("cx.emit(", &format!("{check}\ncx.emit("));
    desk.write("panics/src/lib.rs", &source);
    let hash =
        desk.records(&plugin("erc20_transfers"), DEMO, 3).into_iter().find(|record| record["row"]["block_number"] == 3);
    let log = format!("in log 0 of transaction {}", hash.unwrap()["row"]["tx_hash"].as_str().unwrap());
    let line = format!("at src/lib.rs:{}:", line_of(&source, check));
    assert_has(&desk.fails(&["plugin", "test", "panics"]), &["panicked: too late", &line, "block 3", &log]);
}

#[test]
fn a_script_that_cannot_be_built_names_its_line() {
    let desk = Desk::new("broken");
    for (file, source, parts) in [
        ("syntax.ts", "const a = 1;\nconst = ;", &["syntax.ts:2"][..]),
        (
            "top.ts",
            "import { table } from 'weir';\nexport default table('t', { a: 'u64' });",
            &["`u64`", "at top.ts:2"],
        ),
        ("empty.js", "export default {};", &["export default plugin("]),
        ("syntax.py", "a = 1\ndef (", &["SyntaxError", "syntax.py:2"]),
    ] {
        desk.write(file, source);
        assert_has(&desk.fails(&["plugin", "build", file]), parts);
    }
}

/// Its hook passes on the rows that a fork voids, so it both writes and reads every type.
const EVERY_TYPE: &str = r#"
import { chain, plugin, StateMap, table } from "weir";

const all = table("all", {
  id: "uint32", flag: "bool", small: "int32[]", long: "int64[]", wide: "uint64[]", signed: "int256[]", big: "bigint[]",
  huge: "uint256[]", ratio: "double", text: "string", none: "address?", data: "bytes", time: "timestamp", json: "json",
}, { key: ["id"] });
const notes = new StateMap("notes", ["string", "uint64"]);

export default plugin({
  params: ["fault"],
  inputs: { chain: chain({ transactions: [{}] }) },
  tables: [all],
  *transform(batch) {
    const [sent] = batch.transactions();
    for (const key of [["a\0é", 300], ["a", 2], ["a\0é", 1]]) notes.set(key, { big: 2n ** 70n });
    const row = {
      id: 1, flag: sent.succeeded, small: [-(2 ** 31), 0], long: [-(2n ** 63n), 2n ** 63n - 1n], wide: [2 ** 32, 2n ** 64n - 1n],
      signed: [-1n, -128n, -129n, 0n, 127n, 128n, -(2n ** 255n)], big: [2n ** 511n - 1n], huge: [0n, 256n], ratio: -0.5,
      text: "é😀".repeat(30), none: null, data: sent.input.slice(0, 10), time: new Date(-1000), json: [...notes.entries("a\0é")],
    };
    yield all.row({ ...row, ...JSON.parse(batch.params.fault ?? "{}") });
    yield all.delete({ id: 2 });
  },
  notices: [all],
  invalidate: (reorg) => reorg.rows(all).map((row) => all.row(row)),
});
"#;

#[test]
fn typescript_writes_and_reads_every_type_and_refuses_wrong_values() {
    let desk = Desk::new("types");
    desk.write("types.js", EVERY_TYPE);
    desk.ok(&["plugin", "test", "types.js"]);
    let lines = json_lines(&desk.read("types.fixtures/snapshot.jsonl"));
    let big = json!({"big": (1u128 << 70).to_string()});
    let row = json!({
        "id": 1, "flag": true, "small": [i32::MIN, 0], "long": [i64::MIN, i64::MAX], "wide": [1u64 << 32, u64::MAX],
        "signed": ["-1", "-128", "-129", "0", "127", "128", alloy_primitives::I256::MIN.to_string()],
        "big": [(alloy_primitives::U512::MAX >> 1usize).to_string()], "huge": ["0", "256"], "ratio": -0.5,
        "text": "é😀".repeat(30), "none": null, "data": "0xa9059cbb", "time": "1969-12-31T23:59:59Z",
        "json": [[["a\0é", "1"], big], [["a\0é", "300"], big]],
    });
    assert_eq!(lines[0]["record"], json!({"table": "all", "op": "upsert", "row": row}));
    assert_eq!(lines[1]["record"], json!({"table": "all", "op": "delete", "row": {"id": 2}}));
    assert_eq!(lines.last().unwrap()["notice"]["row"], row);

    let line = format!("at types.js:{}", line_of(EVERY_TYPE, "yield all.row"));
    for fault in [r#"{"id":-1}"#, r#"{"huge":[1.5]}"#, r#"{"none":"0x12"}"#, r#"{"text":null}"#, r#"{"data":"0x123"}"#]
    {
        let column = format!("column `{}` of table `all`", fault.split('"').nth(1).unwrap());
        assert_has(
            &desk.fails(&["plugin", "test", "types.js", "--param", &format!("fault={fault}")]),
            &[&column, &line],
        );
    }
    let error = desk.fails(&["plugin", "test", "types.js", "--param", r#"fault={"data":"0x1zz1"}"#]);
    assert_has(&error, &["has `zz` among its hex digits"]);
}

#[test]
fn typescript_rounds_no_integer_of_a_pushed_object() {
    let desk = Desk::new("integers");
    let script = r#"
        import { jsonTable, plugin, rows } from "weir";
        const pushed = jsonTable();
        export default plugin({ inputs: { events: rows(pushed) }, transform: (batch) => [...batch.rows(pushed)] });
    "#;
    desk.write("echo.js", script);
    let same = r#""safe":9007199254740991,"ratio":0.1234567890123456,"text":"a\":12345678901234567890""#;
    desk.write("echo.fixtures/events.jsonl", format!(r#"{{{same},"wide":[-9007199254740993]}}"#));
    desk.ok(&["plugin", "test", "echo.js"]);
    let expected = json_lines(&format!(r#"{{{same},"wide":["-9007199254740993"]}}"#));
    assert_eq!(json_lines(&desk.read("echo.fixtures/snapshot.jsonl"))[0]["record"]["row"], expected[0]);
}
