//! The SDK's behaviour, through the host that `cargo test` uses.

use serde::Deserialize;
use weir_sdk::evm::Changed;
use weir_sdk::prelude::*;
use weir_sdk::primitives::aliases::{I24, U112};
use weir_sdk::sol_types::{SolCall, SolEvent};
use weir_sdk::testing::{Test, TestBlock, TestTransaction};

sol! {
    event Transfer(address indexed from, address indexed to, uint256 value);
    event Orders((uint8, (address, int24)[])[] orders);
    function burn(uint256 amount);
}

mod nft {
    weir_sdk::sol! { event Transfer(address indexed from, address indexed to, uint256 indexed id); }
}

const A: Address = Address::repeat_byte(0xaa);
const B: Address = Address::repeat_byte(0xbb);

#[derive(Row)]
struct Note {
    text: String,
}

fn note(cx: &mut Context, text: impl ToString) -> Result {
    cx.emit(&Note { text: text.to_string() })
}

fn notes(output: Result<weir_sdk::testing::Output>) -> Vec<String> {
    output.unwrap().rows::<Note>().unwrap().into_iter().map(|note| note.text).collect()
}

fn transfer(value: u8) -> Transfer {
    Transfer { from: A, to: B, value: U256::from(value) }
}

fn misshapen_transfers() -> TestBlock {
    let topics = [Transfer::SIGNATURE_HASH, A.into_word(), B.into_word(), B256::ZERO];
    TestBlock::new(1)
        .log(A, &topics[..1], &[0; 96])
        .log(A, &topics, &[])
        .log(A, &topics[..3], &[0; 31])
        .log(A, &topics[..3], &[0; 64])
        .event(A, &transfer(5))
}

#[test]
fn p9_logs_of_another_shape_are_skipped_and_counted() {
    let mut test = Test::new(|plugin| {
        plugin.table::<Note>().chain().on_event(|event: Transfer, _, cx| note(cx, event.value));
    })
    .unwrap();
    assert_eq!(notes(test.block(misshapen_transfers())), ["5"]);
    assert_eq!(test.log(), ["skipped logs that do not fit Transfer(address,address,uint256): 4"]);
}

#[test]
fn p9_a_strict_handler_halts_and_names_the_log() {
    let mut test = Test::new(|plugin| {
        plugin.chain().select::<Transfer>().strict();
    })
    .unwrap();
    let error = format!("{:?}", test.block(misshapen_transfers()).unwrap_err());
    let start =
        "a log with 1 topics and 96 bytes of data does not fit Transfer(address,address,uint256)\n  in log 0 of";
    assert!(error.starts_with(start) && error.contains("\nhelp: "), "{error}");
}

#[test]
fn p9_nested_tuple_arrays_decode_and_no_truncation_of_them_does() {
    let mut test = Test::new(|plugin| {
        plugin.table::<Note>().chain().on_event(|event: Orders, _, cx| note(cx, event.orders[1].1[0].1));
    })
    .unwrap();
    let event = Orders { orders: vec![(1, vec![]), (2, vec![(A, I24::unchecked_from(-7))])] };
    let data = event.encode_data();
    let block =
        (0..=data.len()).fold(TestBlock::new(1), |block, end| block.log(A, &[Orders::SIGNATURE_HASH], &data[..end]));
    assert_eq!(notes(test.block(block)), ["-7"]);
}

#[test]
fn each_handler_gets_only_what_its_own_filter_matches() {
    let mut test = Test::new(|plugin| {
        let chain = plugin.table::<Note>().chain();
        chain.on_event(|_: Transfer, _, cx| note(cx, "a")).strict().filter(|| Ok(LogFilter::new().addresses([A])));
        chain.on_event(|_: nft::Transfer, _, cx| note(cx, "nft"));
        chain.on_log(|_, cx| note(cx, "to a")).filter(|| Ok(LogFilter::new().topic(2, [A.into_word()])));
    })
    .unwrap();
    let nft = nft::Transfer { from: B, to: A, id: U256::ZERO };
    let block = TestBlock::new(1).event(B, &transfer(1)).event(A, &transfer(2)).event(A, &nft);
    assert_eq!(notes(test.block(block)), ["a", "nft", "to a"]);
}

#[test]
fn transactions_logs_calls_and_changes_come_in_order() {
    let mut test = Test::new(|plugin| {
        let chain = plugin.table::<Note>().chain().log_transactions();
        chain.on_block(|block, cx| note(cx, format!("block {}", block.number())));
        chain.on_change(|change, cx| note(cx, change.what() == Changed::Storage(B256::ZERO)));
        chain
            .on_call(|call, cx| note(cx, format!("call {}", call.caller()[0])))
            .filter(|| Ok(CallFilter::new().addresses([B])));
        chain.on_log(|log, cx| note(cx, format!("log by {}", log.transaction()?.from()[0])));
        chain
            .on_transaction(|sent, cx| note(cx, format!("burn {}", sent.decode::<burnCall>().unwrap().amount)))
            .filter(|| Ok(TransactionFilter::new().to([B]).selectors([burnCall::SELECTOR])));
    })
    .unwrap();
    let burn = |from: u8, to, failed| TestTransaction {
        from: Address::repeat_byte(from),
        to: Some(to),
        input: burnCall { amount: U256::from(from) }.abi_encode().into(),
        failed,
        ..TestTransaction::default()
    };
    let block = TestBlock::new(9).transaction(burn(1, A, false)).log(A, &[], &[]);
    let block = block.transaction(burn(2, B, false)).log(A, &[], &[]).transaction(burn(3, B, true));
    let block = block.storage_change(A, B256::ZERO, U256::ZERO, U256::MAX);
    assert_eq!(notes(test.block(block)), ["log by 1", "burn 2", "log by 2", "burn 3", "call 2", "true", "block 9"]);
}

#[derive(Row, Debug, Clone, PartialEq)]
#[row(table = "all", key(text, small))]
struct Everything {
    small: u8,
    text: String,
    #[row(name = "Type")]
    r#type: Option<i64>,
    tick: I24,
    reserve: U112,
    wide: Vec<i128>,
    signed: Vec<I256>,
    big: Vec<BigInt>,
    unsigned: Vec<U256>,
    bytes: Vec<u8>,
    float: f64,
    json: Json,
    time: Timestamp,
}

#[test]
fn every_column_type_passes_from_one_plugin_to_another() {
    let mut test = Test::new(|plugin| {
        let input = plugin.table::<Everything>().input("rows");
        input.on_row(|row: Everything, cx| cx.emit(&row));
        input.on_delete::<Everything>(|key, cx| cx.delete::<Everything>(&key));
    })
    .unwrap();
    let row = Everything {
        small: 255,
        text: "é\0".into(),
        r#type: None,
        tick: I24::MIN,
        reserve: U112::MAX,
        wide: vec![i128::MIN, -(1 << 64), -(1 << 63) - 1, -129, -1, 0, 128, 1 << 63, 1 << 64, i128::MAX],
        signed: vec![I256::MIN, I256::MAX],
        big: vec![BigInt::MIN, BigInt::MINUS_ONE, BigInt::ZERO, BigInt::MAX],
        unsigned: vec![U256::ZERO, U256::from(256), U256::MAX],
        bytes: vec![],
        float: -0.5,
        json: json!({"b": [1], "a": null}),
        time: Timestamp(-1),
    };
    let rows = [row.clone(), Everything { r#type: Some(0), wide: vec![], ..row }];
    assert_eq!(test.rows("rows", 1, &rows).unwrap().rows::<Everything>().unwrap(), rows);
    let keys = [("x".to_string(), 0)];
    assert_eq!(test.deletes::<Everything>("rows", 2, &keys).unwrap().deletes::<Everything>().unwrap(), keys);
}

#[test]
fn state_scans_in_the_natural_order_of_its_keys() {
    #[derive(Stored, Debug, PartialEq)]
    struct Value(Option<I24>, Vec<String>);
    const MAP: Map<(String, i32), Value> = Map::new("map");
    const OTHER: Map<(), u8> = Map::new("map2");
    let value = || Value(Some(I24::MINUS_ONE), vec![String::new()]);
    let mut keys: Vec<(String, i32)> =
        ["b", "a\0", "", "ab", "a"].iter().flat_map(|text| (-200..200).map(|n| (text.to_string(), n * 99))).collect();
    keys.iter().for_each(|key| MAP.set(key, &value()));
    OTHER.set(&(), &1);
    keys.sort();
    let expected: Vec<_> = keys.into_iter().map(|key| (key, value())).collect();
    assert_eq!(MAP.entries().collect::<Result<Vec<_>>>().unwrap(), expected);
    assert_eq!(MAP.entries_of(&"a".into()).count(), 400);
    let error = Map::<(), u32>::new("map2").get(&()).unwrap_err().to_string();
    assert!(error.contains("stored as another type"), "{error}");
}

#[test]
fn a_failed_step_keeps_no_state_and_its_error_names_the_line() {
    const SEEN: Sums<()> = Sums::new("seen");
    let mut test = Test::new(|plugin| {
        plugin.chain().on_log(|_, cx| {
            SEEN.add(&(), 1);
            note(cx, "x".parse::<u8>()?)
        });
    })
    .unwrap();
    let error = format!("{:?}", test.block(TestBlock::new(1).log(A, &[], &[])).unwrap_err());
    assert!(error.contains(&format!("\n  at {}:", file!())) && error.contains("in log 0 of transaction 0x"), "{error}");
    assert_eq!(SEEN.get(&()).unwrap(), BigInt::ZERO);
}

#[test]
fn bad_params_are_refused_at_load() {
    fn define(plugin: &mut Plugin) {
        plugin.param::<u8>("count");
        plugin.list_param::<Address>("tokens");
        plugin.chain().select::<Transfer>();
    }
    let refusal = |params: &[(&str, &str)]| Test::with_params(define, params).err().map(|error| error.to_string());
    let typed = format!(" {A},\n0X{} ", "BB".repeat(20));
    assert_eq!(refusal(&[("count", " 1"), ("tokens", &typed)]), None);
    for (params, message) in [
        (&[][..], "param `count` is missing"),
        (&[("count", "256")], "param `count` cannot be `256`"),
        (&[("count", "1"), ("tokens", "")], "param `tokens` is empty"),
        (&[("count", "1"), ("tokens", "0x12")], "param `tokens` cannot be `0x12`"),
        (&[("count", "1"), ("token", "")], "there is no param `token`\nhelp: this plugin takes count, tokens"),
    ] {
        assert!(refusal(params).unwrap().starts_with(message), "{:?}", refusal(params));
    }
}

#[test]
fn pushed_json_that_does_not_fit_is_skipped_with_a_warning_unless_strict() {
    #[derive(Deserialize)]
    struct Ping {
        id: u8,
    }
    let mut test = Test::new(|plugin| {
        let echo = |ping: Ping, cx: &mut Context| cx.emit_json("pongs", &json!({"id": ping.id}));
        plugin.json_table("pongs").input("lenient").on_json(echo);
        plugin.input("strict").on_json(echo).strict();
    })
    .unwrap();
    let objects = [json!({"id": "one"}), json!({"id": 2})];
    assert_eq!(test.push("lenient", &objects).unwrap().json::<Json>("pongs").unwrap(), [json!({"id": 2})]);
    assert!(test.log()[0].contains("in record 0 of message 0 of input `lenient`"), "{:?}", test.log());
    assert!(test.push("strict", &objects).is_err());
}
