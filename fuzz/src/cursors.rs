//! Both kinds of cursor. The input is what lies under the seal.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use weir_firehose::cursor as firehose;
use weir_stream::{Cursor, Mark};
use xxhash_rust::xxh3::xxh3_64;

/// A cursor that is taken means the same when it is written again.
fn round_trip<C: FromStr + Display + Debug + PartialEq>(text: &str) -> Option<()> {
    let cursor = text.parse::<C>().ok()?;
    assert_eq!(cursor.to_string().parse::<C>().ok(), Some(cursor));
    Some(())
}

pub fn own(input: &[u8]) -> Option<()> {
    round_trip::<Cursor>(&String::from_utf8_lossy(input));
    round_trip::<Cursor>(&URL_SAFE_NO_PAD.encode([input, &xxh3_64(input).to_le_bytes()[..4]].concat()))
}

pub fn own_seeds() -> Vec<Vec<u8>> {
    let moved = Cursor { epoch: 3, position: 300, progress: Mark::of_block(1 << 40, vec![], -1), ..Cursor::default() };
    let unsealed = |cursor: Cursor| {
        let sealed = URL_SAFE_NO_PAD.decode(cursor.to_string()).unwrap();
        sealed[..sealed.len() - 4].into()
    };
    [Cursor::default(), moved].map(unsealed).into()
}

pub fn firehose(input: &[u8]) -> Option<()> {
    round_trip::<firehose::Cursor>(&String::from_utf8_lossy(input));
    round_trip::<firehose::Cursor>(&firehose::seal(input)?)
}

pub fn firehose_seeds() -> Vec<Vec<u8>> {
    crate::texts(&["c1:1:12:bb:10:aa", "c2:16:10:aa:12:bb", "c3:2:12:bb:13:cc:10:aa"])
}
