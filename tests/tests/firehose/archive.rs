//! The merger, the indexer and reading back, on a store in this process.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;
use weir_chain::evm::Evm;
use weir_firehose::archive::Archives;
use weir_stream::{Chain, EventKind, Message, Options, Parts, Store, Stream, Writer};
use weir_tests::firehose::*;

struct Rig {
    folder: TempDir,
    place: Option<String>,
}

impl Rig {
    fn new(place: Option<&str>, first_block: u64) -> Self {
        let rig = Self { folder: TempDir::new().unwrap(), place: place.map(Into::into) };
        Store::open(rig.folder.path())
            .unwrap()
            .create("eth", schema(first_block, "traces", ""))
            .unwrap()
            .commit()
            .unwrap();
        rig
    }

    /// Opens the store afresh, as a restart does.
    fn open(&self) -> (Stream, std::sync::Arc<Archives>) {
        let store = Store::open(self.folder.path()).unwrap();
        (store.stream("eth").unwrap(), Archives::attach(&store, self.place.as_deref()).unwrap())
    }

    /// Makes a change, and returns the stream as it was before the merger ran.
    fn change(&self, change: impl FnOnce(&mut Writer)) -> Vec<Message> {
        let (stream, archives) = self.open();
        change(&mut stream.writer().unwrap());
        let before = read(&stream, Options::default()).unwrap();
        archives.catch_up().unwrap();
        before
    }

    fn files(&self, suffix: &str) -> Vec<PathBuf> {
        files_ending(self.place.as_ref().map_or(self.folder.path(), Path::new), suffix)
    }
}

fn read(stream: &Stream, options: Options) -> Result<Vec<Message>, String> {
    let (mut subscription, mut messages) =
        (stream.subscribe(Options { follow: false, ..options }).unwrap(), Vec::new());
    while !subscription.is_done() {
        for event in subscription.poll().map_err(|error| error.to_string())?.events {
            if let EventKind::Data { message, .. } = event.kind {
                messages.push(message);
            }
        }
    }
    Ok(messages)
}

fn rewind(writer: &mut Writer, length: u64) {
    writer.rewind(length, &writer.message(length - 1, Parts::View).unwrap().mark).unwrap();
    writer.commit().unwrap();
}

fn numbers(messages: &[Message]) -> Vec<u64> {
    messages.iter().map(|message| message.mark.number().unwrap()).collect()
}

fn rare_blocks(stream: &Stream) -> Result<Vec<u64>, String> {
    let filter = json!({"logs": [{"addresses": [const_hex::encode(RARE)]}]}).to_string();
    let filter = Some(Evm.plugin_filter(&filter, &stream.status().schema).unwrap());
    read(stream, Options { filter, ..Options::default() }).map(|messages| numbers(&messages))
}

fn flip_middle_byte(path: &Path) {
    let mut content = fs::read(path).unwrap();
    let middle = content.len() / 2;
    content[middle] ^= 1;
    fs::write(path, content).unwrap();
}

#[test]
fn final_blocks_become_bundles_and_read_back_the_same() {
    let rig = Rig::new(None, 50);
    // Large enough for a bundle to have several frames.
    let chain = Branch { transactions: 40, ..MAIN };
    let before = rig.change(|writer| chain.append(writer, 50..330));
    let (stream, _archives) = rig.open();
    assert_eq!(stream.status().first_stored, 250);
    assert!(read(&stream, Options::default()).unwrap() == before);
    let views = read(&stream, Options { parts: Parts::View, ..Options::default() }).unwrap();
    assert!(views.iter().map(|it| (&it.view, it.payload.len())).eq(before.iter().map(|it| (&it.view, 0))));
    for sequence in [0, 49, 50, 137, 249, 250] {
        assert!(stream.message(sequence, Parts::All).unwrap().as_ref() == Some(&before[sequence as usize]));
    }

    let bundles = rig.files(".dbin.zst");
    let names: Vec<_> = bundles.iter().map(|path| path.file_name().unwrap()).collect();
    assert_eq!(names, ["0000000000.dbin.zst", "0000000100.dbin.zst", "0000000200.dbin.zst"]);
    let blocks = bundles.iter().flat_map(|path| read_dbin(path));
    assert!(
        blocks
            .map(|block| (block.place.id, block.payload))
            .eq((50..300).map(|it| (chain.id(it), chain.block(it).payload)))
    );
}

#[test]
fn skipped_heights_leave_header_only_bundles() {
    let rig = Rig::new(None, 0);
    let before = rig.change(|writer| append_final(writer, [5, 98, 310, 400].map(|number| MAIN.block(number))));
    let sizes: Vec<_> = rig.files(".dbin.zst").iter().map(|path| read_dbin(path).len()).collect();
    assert_eq!(sizes, [2, 0, 0, 1]);
    assert_eq!(read_dbin(&rig.files("300.dbin.zst")[0])[0].place.parent_num, 98);
    assert_eq!(read(&rig.open().0, Options::default()).unwrap(), before);
}

#[test]
fn blocks_leave_the_store_beside_a_live_writer_unless_it_rewinds_first() {
    let rig = Rig::new(None, 0);
    let (stream, archives) = rig.open();
    let mut writer = stream.writer().unwrap();
    MAIN.append(&mut writer, 0..210);
    archives.catch_up().unwrap();
    rewind(&mut writer, 150);
    let fork = MAIN.fork('b', 150);
    fork.append(&mut writer, 150..210);
    assert_eq!(stream.status().first_stored, 0);
    archives.catch_up().unwrap();
    writer.commit().unwrap();
    assert_eq!(stream.status().first_stored, 200);
    let payloads = read(&stream, Options::default()).unwrap().into_iter().map(|message| message.payload);
    assert!(payloads.eq((0..210).map(|number| fork.block(number).payload.value)));
}

#[test]
fn a_rewind_below_the_archive_leaves_no_trace() {
    let place = TempDir::new().unwrap();
    let (rig, clean) = (Rig::new(place.path().to_str(), 0), Rig::new(None, 0));
    let old = Branch { transactions: 2, rare_every: 5000, ..MAIN };
    let new = Branch { rare_every: 600, ..old.fork('b', 450) };
    rig.change(|writer| old.append(writer, 0..10_050));
    assert_eq!(rig.files(".idx").len(), 1);
    let cut = rig.change(|writer| rewind(writer, 450));
    assert_eq!(numbers(&cut), Vec::from_iter(0..450));
    let partly = rig.change(|writer| new.append(writer, 450..470));
    assert!(partly[460].payload == new.block(460).payload.value);
    rig.change(|writer| new.append(writer, 470..1320));

    let expected = clean.change(|writer| new.append(writer, 0..1320));
    let (stream, _archives) = rig.open();
    assert_eq!(stream.status().first_stored, 1300);
    assert!(read(&stream, Options::default()).unwrap() == expected);
    assert_eq!(rare_blocks(&stream).unwrap(), [7, 607, 1207]);
    assert!(fs::read(&rig.files("400.dbin.zst")[0]).unwrap() == fs::read(&clean.files("400.dbin.zst")[0]).unwrap());
}

#[test]
fn an_index_skips_the_bundles_that_cannot_match() {
    let rig = Rig::new(None, 0);
    let chain = Branch { rare_every: 4000, ..MAIN };
    // The restart in between makes the indexer gather its keys again.
    rig.change(|writer| chain.append(writer, 0..4500));
    rig.change(|writer| chain.append(writer, 4500..12_050));
    let expected = vec![7, 4007, 8007, 12_007];

    let [index] = &rig.files(".idx")[..] else { panic!("one index") };
    let (content, needless) = (fs::read(index).unwrap(), &rig.files("2000.side")[0]);
    fs::write(index, vec![0; content.len()]).unwrap();
    assert_eq!(rare_blocks(&rig.open().0).unwrap(), expected, "without its index");

    fs::write(index, content).unwrap();
    fs::remove_file(needless).unwrap();
    let (stream, _archives) = rig.open();
    assert_eq!(rare_blocks(&stream).unwrap(), expected);
    assert!(read(&stream, Options::default()).unwrap_err().contains("0000002000.side is missing"));
}

#[test]
fn damage_is_reported_with_the_files_name() {
    let rig = Rig::new(None, 0);
    rig.change(|writer| MAIN.append(writer, 0..200));
    flip_middle_byte(&rig.files("100.dbin.zst")[0]);
    let views = || Options { parts: Parts::View, ..Options::default() };
    assert_eq!(read(&rig.open().0, views()).unwrap().len(), 200, "a reader of logs opens no bundle");
    assert!(read(&rig.open().0, Options::default()).unwrap_err().contains("0000000100.dbin.zst is damaged"));
    flip_middle_byte(&rig.files("100.side")[0]);
    assert!(read(&rig.open().0, views()).unwrap_err().contains("0000000100.side is damaged"));
}

#[test]
fn a_bundle_that_another_writer_compressed_is_read() {
    let rig = Rig::new(None, 0);
    let before = rig.change(|writer| MAIN.append(writer, 0..100));
    let bundle = &rig.files(".dbin.zst")[0];
    fs::write(bundle, zstd::encode_all(&zstd::decode_all(&fs::read(bundle).unwrap()[..]).unwrap()[..], 9).unwrap())
        .unwrap();
    assert!(read(&rig.open().0, Options::default()).unwrap() == before);
}

#[test]
fn two_nodes_share_s3_and_a_third_on_another_branch_overwrites_nothing() {
    let Some(s3) = weir_tests::sinks::S3::start() else { return };
    let [one, two, astray] = [(); 3].map(|()| Rig::new(Some(&s3.url("history")), 0));
    let before = one.change(|writer| MAIN.append(writer, 0..250));
    two.change(|writer| MAIN.append(writer, 0..250));

    let (stream, archives) = astray.open();
    MAIN.fork('b', 150).append(&mut stream.writer().unwrap(), 0..250);
    let error = format!("{:#}", archives.catch_up().unwrap_err());
    assert!(
        error.contains("0000000100.dbin.zst is damaged, or holds other blocks") && !error.contains("testtest"),
        "{error}"
    );
    assert_eq!(stream.status().first_stored, 100);

    for rig in [one, two] {
        let (stream, _archives) = rig.open();
        assert_eq!(stream.status().first_stored, 200);
        assert!(read(&stream, Options::default()).unwrap() == before);
    }
}

#[test]
fn an_archive_is_remembered_and_moves_only_with_its_files() {
    let places = TempDir::new().unwrap();
    let [old, new] = ["old", "new"].map(|name| places.path().join(name).display().to_string());
    let mut rig = Rig::new(Some(&old), 0);
    let before = rig.change(|writer| MAIN.append(writer, 0..100));
    rig.place = None;
    assert!(read(&rig.open().0, Options::default()).unwrap() == before);

    let refusal = Archives::attach(&Store::open(rig.folder.path()).unwrap(), Some(&new)).err().unwrap();
    assert!(format!("{refusal:#}").contains(&format!("its blocks are in {old}")), "{refusal:#}");
    fs::rename(&old, &new).unwrap();
    for place in [Some(new), None] {
        rig.place = place;
        assert!(read(&rig.open().0, Options::default()).unwrap() == before);
    }
}

#[test]
fn a_removed_stream_takes_its_files_and_a_logs_stream_has_none() {
    let rig = Rig::new(None, 0);
    rig.change(|writer| MAIN.append(writer, 0..100));
    let (stream, archives) = rig.open();
    let mut txn = stream.store().begin();
    stream.writer().unwrap().remove(&mut txn);
    txn.commit().unwrap();
    MAIN.append(&mut stream.store().create("eth", schema(0, "logs", "")).unwrap(), 0..200);
    archives.catch_up().unwrap();
    assert_eq!(rig.files(".dbin.zst"), [""; 0].map(PathBuf::from));
}

#[test]
fn pruning_deletes_the_bundles_that_it_has_passed() {
    let rig = Rig::new(None, 0);
    let before = rig.change(|writer| MAIN.append(writer, 0..300));
    let (stream, archives) = rig.open();
    stream.prune(0, 150).unwrap();
    archives.catch_up().unwrap();
    assert_eq!((rig.files(".dbin.zst").len(), rig.files(".side").len()), (2, 2));
    let rest = read(&stream, Options { start: weir_stream::Start::Sequence(150), ..Options::default() });
    assert!(rest.unwrap() == before[150..]);
}

#[test]
fn a_forked_block_is_kept_for_fifty_thousand_blocks_or_until_pruning_passes_it() {
    forked_block_is_kept(&[(50_003, 1, true), (50_004, 1, false)]);
    forked_block_is_kept(&[(1000, 1, true), (2000, 1, true), (3000, 3, false)]);
}

/// Each stage is the next block, the first sequence to keep, and whether block 3 is then still there.
fn forked_block_is_kept(stages: &[(u64, u64, bool)]) {
    use weir_firehose::pb::firehose::single_block_request::{BlockHashAndNumber, Reference};
    let rig = Rig::new(None, 0);
    let (stream, archives) = rig.open();
    let mut writer = stream.writer().unwrap();
    MAIN.append(&mut writer, 0..4);
    let mut txn = stream.store().begin();
    weir_firehose::forked::keeper("eth")(&writer.message(3, Parts::All).unwrap(), &mut txn).unwrap();
    txn.commit().unwrap();
    rewind(&mut writer, 3);
    // With a pruned front nothing is merged, which would take long over so wide a gap.
    writer.prune(1).unwrap();
    let server = serve(weir_firehose::server::add_services(Default::default(), stream.store().clone(), None));
    for &(head, first, is_kept) in stages {
        MAIN.append(&mut writer, head..head + 1);
        writer.prune(first).and_then(|()| writer.commit()).unwrap();
        archives.catch_up().unwrap();
        let orphan = Reference::BlockHashAndNumber(BlockHashAndNumber { num: 3, hash: MAIN.id(3) });
        assert_eq!(Client::new(&server.address).fetch(orphan).is_ok(), is_kept);
    }
}
