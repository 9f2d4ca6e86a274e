//! Inputs that once got past a parser, each kept small.

use prost::Message as _;
use weir_firehose::archive::frames::Layout;
use weir_sources::SourceConfig;

use crate::{side, specs};

#[test]
fn a_slash_in_a_password_does_not_make_a_host_and_path_of_it() {
    for text in ["/", "?", "#"] {
        specs::spec(text.as_bytes());
    }
}

#[test]
fn a_percent_sign_before_a_wide_character_in_a_password_is_refused() {
    assert!(weir_sinks::check_spec("mongodb://me:50%aé@127.0.0.1/app").is_err());
}

#[test]
fn a_token_that_is_put_after_a_streams_name_is_not_shown() {
    let config = SourceConfig { specs: vec!["node:127.0.0.1/eth?token=SECRET".into()], ..SourceConfig::default() };
    assert!(!weir_sources::describe(&config).contains("SECRET"));
}

#[test]
fn a_side_file_that_claims_a_huge_item_is_damaged_and_no_memory_is_claimed_for_it() {
    let layout = |ends: &[u64]| {
        let mut bytes = Vec::new();
        for (field, values) in [(1, ends), (2, &[ends.len() as u64]), (3, &[0])] {
            prost::encoding::uint64::encode_packed(field, values, &mut bytes);
        }
        Layout::decode(&bytes[..]).unwrap()
    };
    for size in [1 << 60, u64::MAX] {
        let (views, records) = (layout(&[size]), layout(&[size, size]));
        let table = weir_firehose::archive::side::Table { marks: vec![Default::default()], views, records };
        assert_eq!(side::side(&side::input(&table, b"")), None);
    }
}
