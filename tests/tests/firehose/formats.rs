//! `FIRE BLOCK` lines, dbin files and cursors.

use std::io::{self, BufReader, Read};

use weir_chain::evm::Evm;
use weir_firehose::cursor::{BlockId, Cursor, Step};
use weir_firehose::fire::{Item, MAX_LINE_BYTES, Reader};
use weir_firehose::{Block, dbin};
use weir_stream::Chain;
use weir_tests::firehose::{MAIN, files_ending, read_dbin};
use weir_tests::shared;

fn blocks(input: impl Read) -> Result<Vec<Block>, String> {
    let (mut reader, mut blocks) = (Reader::new(BufReader::new(input)), Vec::new());
    while let Some(item) = reader.read().map_err(|error| format!("{error:#}"))? {
        if let Item::Block(block) = item {
            blocks.push(block);
        }
    }
    Ok(blocks)
}

#[test]
fn a_block_line_carries_any_chains_payload() {
    let log = "starting\nFIRE INIT 3.1 type.googleapis.com/sf.acme.type.v1.Block\nFIRE NOVEL message\n\
               FIRE BLOCK 7 3 Xy 5 Wx 2 1500000000 AA==\nFIRE BLOCK 7 1004 Xz 5 Wx 2 1500000000 AQI=\n";
    let [Block { place, payload }] = &blocks(log.as_bytes()).unwrap()[..] else { panic!("one whole block") };
    assert_eq!((place.num, &*place.id, place.parent_num, &*place.parent_id, place.lib_num), (7, "Xz", 5, "Wx", 2));
    assert_eq!(place.time.map(|time| (time.seconds, time.nanos)), Some((1, 500_000_000)));
    assert_eq!((&*payload.type_url, &payload.value[..]), ("type.googleapis.com/sf.acme.type.v1.Block", &[1, 2][..]));
}

#[test]
fn a_bad_line_is_refused_with_its_position() {
    const INIT: &str = "FIRE INIT 3.0 a.B\n";
    for (log, says) in [
        ("FIRE BLOCK 1 a 0 b 0 0 AA==\n".into(), "line 1 (byte 0): cannot read `BLOCK`: no INIT came before it"),
        ("FIRE INIT 4.0 a.B\n".into(), "protocol `4.0` is unknown"),
        (
            format!("{INIT}FIRE BLOCK 1 a 0 b 0 0 A!==\n"),
            "line 2 (byte 18): cannot read `BLOCK`: the payload is not base64",
        ),
        (format!("{INIT}FIRE BLOCK x a 0 b 0 0 AA==\n"), "field 1 is not a number in range: `x`"),
        (format!("{INIT}FIRE BLOCK 1 a 0 b 0 0\n"), "field 7 is missing"),
        (format!("{INIT}FIRE BLOCK 1 a 0 b 0 0 AAAA AAAA\n"), "it has more than 7 fields"),
        (format!("{INIT}FIRE BLOCK 1 a 0 b 0 0 AAAA"), "line 2 (byte 18): the input ends within this line"),
        ("FIRE INIT 2.0 geth 1\nFIRE BEGIN_BLOCK 9\n".into(), "the input ends within block 9"),
        ("FIRE INIT 2.0 geth 1\nFIRE NOVEL\n".into(), "this protocol has no such message"),
    ] {
        let error = blocks(String::as_bytes(&log)).unwrap_err();
        assert!(error.contains(says), "{error}");
    }
}

#[test]
fn i2_a_line_over_the_limit_is_refused_before_it_ends() {
    let endless = b"FIRE INIT 3.0 a.B\nFIRE BLOCK 1 a 0 b 0 0 ".chain(io::repeat(b'A'));
    assert_eq!(blocks(endless), Err(format!("line 2 (byte 18): the line is over the limit of {MAX_LINE_BYTES} bytes")));
}

#[test]
fn a_huge_ordinary_line_is_shortened() {
    let log = io::repeat(b'x').take(20 << 20).chain(&b"\nFIRE INIT 3.0 a.B\n"[..]);
    let mut reader = Reader::new(BufReader::new(log));
    assert_eq!(reader.read().unwrap(), Some(Item::Other("x".repeat(16 << 10))));
    assert_eq!(reader.read().unwrap(), Some(Item::Init("a.B".into())));
    assert_eq!(reader.position(), format!("line 2 (byte {})", (20 << 20) + 1));
}

#[test]
fn every_public_dbin_file_is_read() {
    let Some(folder) = shared("data/firehose") else { return };
    let check = |block: &Block| {
        let own = Block::ethereum(block.payload.value.clone(), None).unwrap().place;
        assert_eq!(
            (own.num, own.id, own.parent_id),
            (block.place.num, block.place.id.clone(), block.place.parent_id.clone())
        );
        Evm.view(&block.payload.value).unwrap();
        block.place.num
    };
    let numbers = |name: &str| {
        let files = [".dbin.zst", ".dbin"].map(|suffix| files_ending(&folder.join(name), suffix)).concat();
        files.iter().flat_map(|file| read_dbin(file)).map(|block| check(&block)).collect::<Vec<_>>()
    };
    assert_eq!(numbers("merged-blocks/mainnet"), Vec::from_iter(0..600));
    assert_eq!(numbers("merged-blocks/mainnet-legacy"), Vec::from_iter((99..200).chain(199..300)));
    assert_eq!(numbers("one-blocks"), Vec::from_iter((17686110..=17686126).chain([17686164])));
    assert_eq!(numbers("one-blocks-legacy"), [1, 2, 3]);
    assert_eq!(files_ending(&folder, ".dbin").len() + files_ending(&folder, ".dbin.zst").len(), 29);

    let records = files_ending(&folder.join("bstream-blocks"), "");
    assert_eq!(records.len(), 33);
    for record in records {
        check(&dbin::parse_record(std::fs::read(record).unwrap().into()).unwrap());
    }
}

#[test]
fn a_dbin_file_is_whole_only_between_records() {
    let mut content = dbin::header("sf.ethereum.type.v2.Block");
    assert_eq!(content, b"dbin\x01\x00\x2dtype.googleapis.com/sf.ethereum.type.v2.Block");
    let mut ends = vec![content.len()];
    for number in 0..2 {
        dbin::put_record(&mut content, &MAIN.block(number));
        ends.push(content.len());
    }
    for length in 0..=content.len() {
        let read = dbin::Reader::new("x.dbin", &content[..length]).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let whole = ends.iter().position(|end| *end == length).map(|count| (0..count as u64).map(|it| MAIN.block(it)));
        assert_eq!(read.ok(), whole.map(Vec::from_iter), "{length}");
    }
}

#[test]
fn cursors_are_firehoses_own() {
    let id = |number, id: &str| BlockId { number, id: id.into() };
    let known = Cursor { step: Step::New, block: id(12, "bb"), head: id(12, "bb"), lib: id(10, "aa") };
    assert_eq!(known.to_string(), "hrnW7gER7Lr4FVdczHG3NaWwLpcyB1hlB1nvKxFL1No=");
    let settled = Cursor { step: Step::Final, block: id(10, "aa"), ..known.clone() };
    let undone = Cursor { step: Step::Undo, head: id(13, "cc"), ..known.clone() };
    for cursor in [known, settled, undone] {
        let text = cursor.to_string();
        assert_eq!(text.parse::<Cursor>().unwrap(), cursor);
        assert!(text[4..].parse::<Cursor>().is_err());
    }
}
