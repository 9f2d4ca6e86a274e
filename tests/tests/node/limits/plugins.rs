use serde_json::Value;
use weir_tests::Node;
use weir_tests::rpc::{Chain, Proxy, Upstream};

use super::{MIB, capped, capped_with_chain, file, hollow, refused};
use crate::sandbox::error_of;
use crate::{load, refuse_load};

/// Loads the test subject, and gives the error that it halts with.
fn halt(node: &Node, name: &str, params: &[&str]) -> String {
    load(node, name, params);
    error_of(node, name)
}

#[test]
fn a_step_may_reach_each_limit_and_halts_just_past_it() {
    let node = capped_with_chain(1024, 1);
    for (mode, columns, most, cause) in [
        ("key", "a", 1024, "key has 1025 bytes"),
        ("value", "a", 16 * MIB, "the limit is 16777216"),
        ("values", "a", 127, "more than 128 MiB of state"),
        ("nested", "a:json", 90, "limit of 90 levels"),
        ("list", "a:list", 1_000_000, "has 1000001 values"),
        ("handles", "a", 10_000, "more than 10000 open WASI handles"),
    ] {
        // Block 0 is at the limit, and block 1 past it.
        let params = [&*format!("mode={mode}"), &format!("columns={columns}"), &format!("size={most}")];
        refused(&["failed on block 1", cause], || halt(&node, mode, &params));
        node.ok(&["plugin", "remove", mode]);
    }
    refused(&["limit of 1000000"], || halt(&node, "rows", &["mode=rows", "columns=a:optional", "size=1000001"]));
    let wide = ["mode=rows", "width=1024", "name_bytes=255", "size=997"];
    refused(&["column names alone pass the limit of 256 MiB"], || halt(&node, "names", &wide));
    node.assert_stayed_under_cap();
}

#[test]
fn state_past_a_page_follows_in_the_next() {
    let node = capped_with_chain(300, 0);
    for (mode, size, first_page) in [("keys", 10_001, 10_000), ("values", 3, 2)] {
        load(&node, mode, &[&format!("mode={mode}"), &format!("size={size}"), "stateless=1"]);
        node.wait_for_block(mode, 0);
        let page = |after: &str| node.json(&["plugin", "state", mode, "--limit=20000", "--after", after]);
        let outline = |page: &Value| (page["entries"].as_array().unwrap().len(), page["more"] == true);
        let first = page("0x");
        assert_eq!(outline(&first), (first_page, true));
        assert_eq!(outline(&page(first["entries"][first_page - 1]["key"].as_str().unwrap())), (1, false));
    }
    node.assert_stayed_under_cap();
}

#[test]
fn eth_calls_past_their_limits_halt_the_plugin() {
    let (node, proxy) = (capped(400), Proxy::start(Chain::new(1)));
    proxy.on_call(|call, chain| match call.method.as_str() {
        "eth_call" => Ok(format!("0x{}", "00".repeat(MIB)).into()),
        _ => chain.answer(call),
    });
    node.ok(&["source", "add", "chain", &proxy.spec()]);
    for (size, cause) in [(100_001, "more than 100000 eth-calls"), (65, "gave more than 64 MiB")] {
        let name = format!("calls{size}");

        refused(&["failed on block 0", cause], || {
            halt(&node, &name, &["mode=calls", &format!("size={size}"), "--allow=eth-call"])
        });
    }
    node.assert_stayed_under_cap();
}

/// Some 100 KB that the compiler spends hundreds of megabytes on: each of many locals is live across each of many branches.
fn tangle() -> String {
    let branches: String =
        (1..8000).map(|at| format!("(if (local.get 0) (then (local.set {} (local.get 0))))", at % 6000 + 1)).collect();
    let sum: String = (1..=6000).map(|local| format!("local.get {local} i32.add ")).collect();
    format!("(func (param i32) (result i32) (local {}) {branches} local.get 0 {sum})", "i32 ".repeat(6000))
}

#[test]
fn a_huge_module_or_manifest_is_refused_at_load() {
    // Reaching the usual limit would take the compiler long.
    let node = Node::start_capped(400, vec![("WEIR_COMPILE_MIB", "300".into())], &[]);
    let refusal = |path: &str| node.fails(&["plugin", "load", path]);
    refused(&["limit of 128 MiB"], || refusal(&hollow(&node, "huge.wasm", 128 * MIB + 1)));
    let exports = ["describe", "process", "invalidate"].map(|name| format!(r#"(export "{name}" (func $f))"#)).concat();
    let twice = |core: &str| {
        let instances = "(core instance $i (instantiate $m)) (core instance (instantiate $m))";
        let lifted = r#"(func $f (canon lift (core func $i "f")))"#;
        wat::parse_str(format!(
            r#"(component (core module $m {core} (func (export "f"))) {instances} {lifted} {exports})"#
        ))
    };
    for (module, cause) in [
        (twice(&tangle()).unwrap(), "compiling it takes more than the limit of 300 MiB"),
        // Each has one page more than half of the limit.
        (twice("(memory 2049)").unwrap(), "memory limit of 256 MiB"),
        (twice("(table 100001 funcref)").unwrap(), "100000"),
    ] {
        refused(&[cause], || refusal(&file(&node, "huge.wasm", &module)));
    }
    for (params, cause) in [
        (&["inputs=65"][..], "1 to 64 inputs"),
        (&["tables=1025"], "1025 tables"),
        (&["width=1025"], "1025 columns in a table"),
        (&["tables=137", "width=73"], "10001 columns in all"),
        (&["width=1", "name_bytes=256"], "256 bytes in a name"),
    ] {
        refused(&["manifest is not valid", cause], || refuse_load(&node, "subject", params));
    }
    node.assert_stayed_under_cap();
}
