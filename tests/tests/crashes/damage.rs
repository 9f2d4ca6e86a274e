//! Flipped bits and torn tails. A read gives what was written or an error, and never anything else.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tempfile::TempDir;
use weir_stream::{Area, Error, Store};
use weir_tests::{Node, json_lines, plugin, succeed, wait_for, weir};

use crate::load::HTTP;
use crate::{copy_folder, files, journals, setting};

const AREAS: [Area; 5] = [Area::Meta, Area::State, Area::Blob, Area::Log, Area::Changes];

type Change = dyn Fn(&Path) -> std::io::Result<()>;

/// Overwrites one key in each area, and adds another.
fn commit(store: &Store, round: u8, areas: &[Area], bytes: usize) {
    let mut txn = store.begin();
    for area in areas {
        txn.put(*area, "key", vec![round; 3]);
        txn.put(*area, format!("key{round}"), vec![round; bytes]);
    }
    txn.commit().unwrap();
}

fn contents(data: &Path) -> Result<Vec<(Bytes, Bytes)>, Error> {
    let store = Store::open(data)?;
    let get = |area, key: Bytes| Ok((key.clone(), store.get(area, &key)?.unwrap_or_default()));
    AREAS.iter().flat_map(|area| store.scan(*area, b"key").map(|entry| get(*area, entry?.0))).collect()
}

/// A journal is allocated ahead, with zeros.
fn used_length(path: &Path) -> u64 {
    let mut start = vec![0; 1 << 20];
    let count = fs::File::open(path).unwrap().read_at(&mut start, 0).unwrap();
    start[..count].iter().rposition(|byte| *byte != 0).map_or(0, |last| last as u64 + 1)
}

fn flip(path: &Path, offset: u64, bit: u8) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ (1 << bit)], offset).unwrap();
}

/// What a copy of the store holds after a change to it.
fn contents_after(data: &Path, change: impl FnOnce(&Path)) -> Result<Vec<(Bytes, Bytes)>, Error> {
    let copy = TempDir::new().unwrap();
    copy_folder(data, copy.path());
    change(copy.path());
    contents(copy.path())
}

/// A closed store with tables, blob files, and commits that only its journal holds.
fn small_store() -> TempDir {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    commit(&store, 1, &AREAS, 1100);
    store.flush_all().unwrap();
    (2..5).for_each(|round| commit(&store, round, &AREAS[..2], 5));
    drop(store);
    // This cuts the journal to its length, which makes copies cheap.
    contents(folder.path()).unwrap();
    folder
}

#[test]
fn a_flipped_bit_in_any_file_of_the_store_is_reported_or_harmless() {
    let (folder, stride) = (small_store(), setting("WEIR_STRIDE", 150));
    let (sound, mut random) = (contents(folder.path()).unwrap(), Xoshiro256PlusPlus::seed_from_u64(1));
    let mut outcomes = BTreeMap::<_, [u64; 2]>::new();
    for path in files(&folder.path().join("store")) {
        let name = path.strip_prefix(folder.path()).unwrap().display().to_string();
        let kind = ["jnl", "tables", "blobs", "keyspaces"].into_iter().find(|kind| name.contains(kind));
        let length = path.metadata().unwrap().len();
        // The headers of a batch and of a blob have bytes that fjall's checksums leave out.
        let is_dense = |offset: u64| match kind {
            Some("jnl") => offset + 220 > length,
            Some("blobs") => offset < 44,
            _ => false,
        };
        for offset in 0..length {
            let (bit, is_picked) = (random.random_range(0..8), random.random_range(0..stride) == 0);
            if is_picked || is_dense(offset) {
                let read = contents_after(folder.path(), |copy| flip(&copy.join(&name), offset, bit));
                // A table's trailer has an offset with no checksum, and the system refuses to seek that far.
                let is_reported = |it: &Error| matches!(it, Error::Damaged(_)) || it.to_string().contains("error 22");
                let is_right = read.as_ref().map_or_else(is_reported, |read| *read == sound);
                assert!(is_right, "bit {bit} of byte {offset} of {name}: {:?}", read.map(|read| read.len()));
                outcomes.entry(kind.unwrap_or("other")).or_default()[usize::from(read.is_ok())] += 1;
            }
        }
    }
    println!("flips that were reported, and that changed nothing: {outcomes:?}");
    assert!(["jnl", "tables", "blobs", "keyspaces"].iter().all(|kind| outcomes[kind][0] > 0));
}

#[test]
fn a_missing_file_a_shortened_journal_or_a_huge_count_is_reported() {
    let folder = small_store();
    let length = used_length(&journals(folder.path())[0]);
    let shorten = |length| move |copy: &Path| fs::File::options().write(true).open(&journals(copy)[0])?.set_len(length);
    let claim_sections = |copy: &Path| {
        let table = &files(&copy.join("store/keyspaces/1/tables"))[0];
        let contents = fs::read(table)?.windows(4).rposition(|window| window == b"TOC!").unwrap();
        flip(table, contents as u64 + 7, 7);
        Ok(())
    };
    let changes: [&Change; 7] = [
        &claim_sections,
        &shorten(length - 1),
        &shorten(0),
        &|copy| fs::remove_file(&journals(copy)[0]),
        &|copy| fs::remove_file(copy.join("store/version")),
        &|copy| fs::remove_file(copy.join("store/keyspaces/2/current")),
        &|copy| fs::remove_dir_all(copy.join("store/keyspaces/2")),
    ];
    for (index, change) in changes.iter().enumerate() {
        let read = contents_after(folder.path(), |copy| change(copy).unwrap());
        assert!(matches!(read, Err(Error::Damaged(_))), "change {index}: {read:?}");
    }
}

#[test]
fn s1_a_last_commit_that_is_cut_or_has_a_hole_is_dropped_if_it_was_never_acknowledged() {
    let folder = small_store();
    let (journal, receipt) = (&journals(folder.path())[0], folder.path().join("store/synced"));
    let (before, start, earlier) =
        (contents(folder.path()).unwrap(), used_length(journal), fs::read(&receipt).unwrap());
    commit(&Store::open(folder.path()).unwrap(), 9, &AREAS, 2000);
    // As if the power had failed before the sync returned.
    fs::write(receipt, earlier).unwrap();
    let end = used_length(journal);
    for offset in (start..end).step_by(509) {
        for lost in [end - offset, 512.min(end - offset)] {
            let read = contents_after(folder.path(), |copy| {
                let file = fs::File::options().write(true).open(&journals(copy)[0]).unwrap();
                file.write_all_at(&vec![0; lost as usize], offset).unwrap();
                let store = Store::open(copy).unwrap();
                commit(&store, 4, &AREAS[..2], 5);
            });
            assert!(read.unwrap() == before, "{lost} bytes from {offset}");
        }
    }
    assert!(contents(folder.path()).unwrap().len() > before.len(), "a whole one is kept");
}

#[test]
fn a_node_refuses_a_journal_that_is_damaged_midway_and_leaves_it_as_it_is() {
    let mut node = Node::start();
    for name in ["first", "second", "third"] {
        node.ok(&["source", "add", name, "push"]);
    }
    node.kill();
    let journal = &journals(&node.data_dir())[0];
    let sound = fs::read(journal).unwrap();
    // The tag of the second batch, where fjall alone would cut the journal and go on.
    let offset = sound.windows(4).position(|window| window == b"FJL\x03").unwrap() as u64 + 4;
    flip(journal, offset, 6);
    let refusal = node.fails(&["serve", "--grpc", &node.grpc, "--http", &node.http]);
    let says = [&format!("0.jnl is broken at byte {offset}"), "help: ", "weir restore"];
    assert!(says.iter().all(|words| refusal.contains(words)), "{refusal}");
    flip(journal, offset, 6);
    assert!(fs::read(journal).unwrap() == sound);
    node.restart();
    assert_eq!(node.json(&["stream", "list"]).as_array().unwrap().len(), 3);
}

#[track_caller]
fn assert_damaged(node: &Node, args: &[&str]) {
    let refusal = node.fails(args);
    assert!(refusal.contains("the store is damaged"), "{refusal}");
}

#[test]
fn a_damaged_blob_file_fails_its_readers_and_damaged_state_halts_its_plugin() {
    let mut node = Node::start();
    node.ok(&["source", "add", "notes", "push"]);
    node.ok(&["plugin", "load", &plugin("test_subject"), "--param", "input=json"]);
    let push = |node: &Node, event: String| {
        let push = || HTTP.post(format!("http://{}/v1/streams/notes", node.http)).body(event.clone()).send().unwrap();
        wait_for("a push", || push().error_for_status().ok());
    };
    push(&node, format!(r#"{{"text":"{}"}}"#, "precious ".repeat(200)));
    wait_for("the plugin", || (node.info("subject")["head"] == 0).then_some(()));
    node.stop();
    Store::open(&node.data_dir()).unwrap().flush_all().unwrap();
    // In each file of this kind that holds the text.
    let flip_within = |kind: &str, text: &[u8]| {
        let paths = files(&node.data_dir().join("store/keyspaces"));
        let find = |path: &Path| fs::read(path).unwrap().windows(text.len()).position(|window| window == text);
        let paths = paths.iter().filter(|path| path.parent().unwrap().ends_with(kind));
        let places: Vec<_> = paths.filter_map(|path| Some((path.clone(), find(path)? as u64))).collect();
        assert!(!places.is_empty());
        let toggle = move || places.iter().for_each(|(path, offset)| flip(path, *offset, 0));
        toggle();
        toggle
    };
    let mend = flip_within("blobs", b"precious");
    assert_damaged(&node, &["stream", "tail", "notes", "--no-follow"]);
    assert_damaged(&node, &["verify", "notes"]);
    mend();

    let _ = flip_within("tables", b"\x05count\x01");
    node.ok(&["verify", "notes", "subject"]);
    assert_damaged(&node, &["verify"]);
    assert_damaged(&node, &["backup", node.data_dir().with_file_name("backup").to_str().unwrap()]);
    node.restart();
    push(&node, "{}".into());
    let error = wait_for("the plugin to stop", || node.part("plugins", "subject")["error"].as_str().map(String::from));
    assert!(error.contains("the store is damaged"), "{error}");
    assert_eq!(node.info("subject")["head"], 0);
}

#[test]
fn a_flipped_bit_in_compiled_code_has_it_compiled_again() {
    let cache = TempDir::new().unwrap();
    let run = || {
        let data = TempDir::new().unwrap();
        let mut command = weir(data.path());
        command.args(["run", &plugin("erc20_transfers"), "--source", "demo:interval=0,reorgs=0", "--to", "5"]);
        let events = json_lines(&succeed(command.env("WEIR_CACHE_DIR", cache.path())));
        events.into_iter().filter_map(|event| event.get("records").cloned()).collect::<Vec<_>>()
    };
    let sound = run();
    let path = files(cache.path())
        .into_iter()
        .find(|path| path.extension().is_none() && path.starts_with(cache.path().join("compiled/modules")))
        .unwrap();
    // A place where the file still unpacks, and only a checksum can tell.
    let mut damaged = fs::read(&path).unwrap();
    let is_subtle = |offset: &usize| {
        let mut unchecked = damaged[..damaged.len() - 4].to_vec();
        (unchecked[4], unchecked[*offset]) = (unchecked[4] & !0b100, unchecked[*offset] ^ 1);
        zstd::decode_all(&unchecked[..]).is_ok()
    };
    let offset = (damaged.len() / 8..damaged.len() / 4).find(is_subtle).unwrap();
    damaged[offset] ^= 1;
    fs::write(&path, &damaged).unwrap();
    assert!(sound.len() == 5 && run() == sound && fs::read(&path).unwrap() != damaged);
}

#[test]
fn a_flipped_bit_in_a_bundle_a_side_file_or_an_index_is_reported_or_harmless() {
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=0,reorgs=0,transfers=1,holders=200", "--to", "1010"]);
    let archive = node.data_dir().join("archive");
    let find = |ending: &str| files(&archive).into_iter().find(|path| path.to_str().unwrap().ends_with(ending));
    wait_for("an index", || find(".idx").filter(|_| node.part("sources", "chain")["archive"]["block"] == 999));
    node.stop();
    // The blocks that it printed, and whether it got through.
    let read = |args: &[&str]| {
        let output = node.command(&["stream", "tail", "chain", "--no-follow", "--json"]).args(args).output().unwrap();
        let events = json_lines(std::str::from_utf8(&output.stdout).unwrap());
        let data: Vec<Value> = events.into_iter().filter(|event| event["type"] == "data").collect();
        (data, output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let holder = alloy_primitives::keccak256([&[1, 0, 0, 0].map(u64::to_be_bytes).concat()[..], b"holder"].concat());
    let filter = format!(r#"{{"logs":[{{"topics":[[],["0x{:0>64}"]]}}]}}"#, const_hex::encode(&holder[..20]));
    let (whole, filtered) = (["--to-block", "99"], ["--filter", &filter]);
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for (ending, args) in [("0000.dbin.zst", whole), ("0000.side", whole), (".idx", filtered)] {
        let (path, (sound, ..)) = (find(ending).unwrap(), read(&args));
        let (length, flips, mut reported) = (path.metadata().unwrap().len(), 600 / setting("WEIR_STRIDE", 150), 0);
        assert!(!sound.is_empty());
        for offset in (0..flips).map(|flip| length * flip / flips) {
            let bit = random.random_range(0..8);
            flip(&path, offset, bit);
            let (data, has_passed, said) = read(&args);
            let is_named = said.contains(ending);
            assert!(if has_passed { data == sound } else { is_named && sound.starts_with(&data) }, "{offset}: {said}");
            reported += u64::from(is_named);
            flip(&path, offset, bit);
        }
        println!("{flips} flips in {ending}: {reported} reported, and the rest changed nothing");
        assert!(reported > 0);
    }
}
