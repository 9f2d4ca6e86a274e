//! The Firehose path: reading a node's output, filtering, merging, serving, and finding a rare address.
//!
//! - Blocks are the 17 public mainnet ones with traces, linked into a chain of 300. Rates count the text for
//!   a reader, and the blocks' protobuf otherwise.
//! - Serving runs client and server in this process, over loopback, uncompressed. The bare stream is a tonic
//!   service that sends the same responses from memory.
//! - The rare address is in 10 of 100,000 made-up blocks of 50 logs each. The full scan runs the same filter
//!   over the same side files, with the indexes hidden from it. Each pass opens the store afresh.
//! - Files are in the page cache. A figure is the median of 5 passes, except for those that write.

use std::sync::Arc;

use std::{fs, hint};

use anyhow::{Context, Result, ensure};
use futures::stream::{self, BoxStream, StreamExt};
use tempfile::TempDir;
use tonic::Status;
use tonic::service::Routes;
use weir_abi::evm::{Log, View};
use weir_chain::evm::Evm;
use weir_firehose::archive::Archives;
use weir_firehose::fire::{Item, Reader};
use weir_firehose::pb::firehose::stream_server::{self, StreamServer};
use weir_firehose::pb::firehose::{Request, Response};
use weir_firehose::{Block, server};
use weir_stream::{Chain, EventKind, Filter, Message, Options, Parts, Store};
use weir_tests::firehose::*;
use weir_tests::{Node, shared};

use crate::measure::{median_of, seconds};

/// A debug build only checks that the benchmark works, on less data.
const MAINNET_BLOCKS: u64 = if cfg!(debug_assertions) { 100 } else { 300 };
const SEARCHED_BLOCKS: u64 = if cfg!(debug_assertions) { 10_000 } else { 100_000 };
const LOGS_A_BLOCK: u32 = if cfg!(debug_assertions) { 5 } else { 50 };
const REPEATS: usize = if cfg!(debug_assertions) { 5 } else { 200 };

fn median(pass: impl FnMut() -> Result<f64>) -> Result<f64> {
    median_of(5, pass)
}

fn rate(bytes: usize, seconds: f64) -> String {
    format!("{:.0} MB/s", bytes as f64 / seconds / 1e6)
}

fn read_text(text: &[u8], expected: u64) -> Result<()> {
    let (mut reader, mut blocks) = (Reader::new(text), 0);
    while let Some(item) = reader.read()? {
        if let Item::Block(block) = item {
            hint::black_box(Evm.view(&block.payload.value)?);
            blocks += 1;
        }
    }
    ensure!(blocks == expected, "the reader gave {blocks} blocks");
    Ok(())
}

fn readers(blocks: &[Block]) -> Result<()> {
    let text = INIT.to_owned() + &blocks.iter().map(fire_line).collect::<String>();
    let time = median(|| seconds(|| read_text(text.as_bytes(), MAINNET_BLOCKS)))?;
    println!("| Reader, `FIRE BLOCK` lines to blocks and views | {} | |", rate(text.len(), time));

    let events = fs::read(shared("data/firehose/dmlog/firehose-logs.dmlog").context("no log")?)?.repeat(REPEATS);
    let time = median(|| seconds(|| read_text(&events, 35 * REPEATS as u64)))?;
    println!("| Reader, one event a line, to blocks and views | {} | |", rate(events.len(), time));

    let (node, folder) = (Node::start(), TempDir::new()?);
    let log = folder.path().join("log");
    fs::write(&log, &text)?;
    fs::File::open(&log)?.sync_all()?;
    let time = seconds(|| {
        node.ok(&["source", "add", "eth", &format!("fire-log:{}", log.display())]);
        let (last, client) = (MAINNET_BLOCKS - 1, Client::new(&node.grpc));
        ensure!(client.all(range(last as i64, last))?[0].block.as_ref() == blocks.last().map(|block| &block.payload));
        Ok(())
    })?;
    println!("| `fire-log:` into a node, durable, with the merger running | {} | |", rate(text.len(), time));
    Ok(())
}

fn filters(blocks: &[Block]) -> Result<()> {
    let stored = |block: &Block| {
        let (mark, digest, payload) = Default::default();
        anyhow::Ok(Message { sequence: 0, mark, digest, payload, view: Evm.view(&block.payload.value)? })
    };
    let messages = blocks[..17].iter().map(stored).collect::<Result<Vec<_>>>()?;
    let count =
        |message: &Message| View::new(&message.view).and_then(|view| view.rows::<Log>()).map_or(0, <[Log]>::len);
    let transfer = alloy_primitives::keccak256("Transfer(address,address,uint256)");
    let many: Vec<_> = (0..100_000).map(|index| MAIN.id(index)[..40].to_owned()).collect();
    for (name, entry, least) in [
        ("`Transfer` topic", serde_json::json!({"topics": [[transfer]]}), 3510),
        ("100,000 addresses", serde_json::json!({"addresses": many}), 0),
    ] {
        let filter = Evm.plugin_filter(&serde_json::json!({"logs": [entry]}).to_string(), &schema(0, "traces", ""))?;
        let pass = || {
            let mut kept = 0;
            for mut message in messages.iter().cycle().take(17 * REPEATS).cloned() {
                kept += if filter.apply(&mut message)? { count(&message) } else { 0 };
            }
            ensure!(kept >= least * REPEATS && (least > 0 || kept == 0), "the filter kept {kept} logs");
            Ok(())
        };
        let logs = messages.iter().map(count).sum::<usize>() as f64 * REPEATS as f64;
        println!("| Log filter, {name} | {:.1} ns a log | |", median(|| seconds(pass))? / logs * 1e9);
    }
    Ok(())
}

struct Bare(Vec<Response>);

#[tonic::async_trait]
impl stream_server::Stream for Bare {
    type BlocksStream = BoxStream<'static, Result<Response, Status>>;

    async fn blocks(&self, _: tonic::Request<Request>) -> Result<tonic::Response<Self::BlocksStream>, Status> {
        Ok(tonic::Response::new(stream::iter(self.0.clone()).map(Ok).boxed()))
    }
}

fn serving(blocks: &[Block]) -> Result<()> {
    let bytes: usize = blocks.iter().map(|block| block.payload.value.len()).sum();
    let folder = TempDir::new()?;
    let store = Store::open(folder.path())?;
    let mut writer = store.create("eth", schema(0, "traces", ""))?;
    blocks.chunks(8).for_each(|some| append_final(&mut writer, some.to_vec()));
    drop(writer);
    let all = || range(0, MAINNET_BLOCKS - 1);
    let weir = serve(server::add_services(Routes::default(), store.clone(), None));
    let responses = Client::new(&weir.address).all(all())?;
    ensure!(responses.iter().flat_map(|response| &response.block).eq(blocks.iter().map(|block| &block.payload)));
    let bare = serve(Routes::new(StreamServer::new(Bare(responses))));
    let time = |server: &Served| {
        let pass = || {
            let sizes =
                Client::new(&server.address).blocks(all())?.map(|it| Ok(it?.block.map_or(0, |it| it.value.len())));
            ensure!(sizes.sum::<Result<usize>>()? == bytes, "some bytes did not come");
            Ok(())
        };
        median(|| seconds(pass))
    };
    let (bare, stored) = (time(&bare)?, time(&weir)?);
    let archives = Archives::attach(&store, None)?;
    let merging = seconds(|| archives.catch_up())?;
    ensure!(store.stream("eth")?.status().first_stored == MAINNET_BLOCKS, "blocks are left in the store");
    println!("| Merging and indexing | {} | |", rate(bytes, merging));
    println!("| Serving: a bare tonic stream | {} | |", rate(bytes, bare));
    for (name, time) in [("the store", stored), ("bundles", time(&weir)?)] {
        println!("| Serving from {name} | {}, {:.0}% of bare | 70% |", rate(bytes, time), bare / time * 100.0);
    }
    Ok(())
}

/// A filter that the archive cannot turn into keys.
struct Unindexed(Arc<dyn Filter>);

impl Filter for Unindexed {
    fn parts(&self) -> Parts {
        self.0.parts()
    }

    fn apply(&self, message: &mut Message) -> Result<bool> {
        self.0.apply(message)
    }
}

fn rare_address() -> Result<()> {
    let (folder, schema) = (TempDir::new()?, schema(0, "traces", ""));
    let chain = Branch { transactions: LOGS_A_BLOCK, rare_every: SEARCHED_BLOCKS / 10, ..MAIN };
    let store = Store::open(folder.path())?;
    store.create("eth", schema.clone())?.commit()?;
    for first in (0..SEARCHED_BLOCKS).step_by(10_000) {
        let mut writer = store.stream("eth")?.writer()?;
        (first..first + 10_000).step_by(500).for_each(|first| chain.append(&mut writer, first..first + 500));
        drop(writer);
        Archives::attach(&store, None)?.catch_up()?;
    }
    drop(store);
    let filter =
        Evm.plugin_filter(&format!(r#"{{"logs":[{{"addresses":["{}"]}}]}}"#, const_hex::encode(RARE)), &schema)?;
    let search = |filter: &Arc<dyn Filter>| {
        let store = Store::open(folder.path())?;
        Archives::attach(&store, None)?;
        let (stream, mut found) = (store.stream("eth")?, Vec::new());
        seconds(|| {
            let mut reader =
                stream.subscribe(Options { filter: Some(filter.clone()), follow: false, ..Options::default() })?;
            while !reader.is_done() {
                for event in reader.poll()?.events {
                    if let EventKind::Data { message, .. } = event.kind {
                        found.push(message.sequence);
                    }
                }
            }
            ensure!(
                found.iter().copied().eq((RARE_AT..SEARCHED_BLOCKS).step_by(chain.rare_every as usize)),
                "{found:?}"
            );
            Ok(())
        })
    };
    let hidden: Arc<dyn Filter> = Arc::new(Unindexed(filter.clone()));
    let (scan, indexed) = (median(|| search(&hidden))?, median(|| search(&filter))?);
    println!("| A rare address in {SEARCHED_BLOCKS} blocks: full scan | {:.0} ms | |", scan * 1e3);
    println!("| The same with indexes | {:.1} ms, {:.0} times as fast | 100 times |", indexed * 1e3, scan / indexed);
    Ok(())
}

pub fn run() -> Result<()> {
    println!("| Firehose | Result | Goal |\n|---|---|---|");
    shared("data/firehose").context("the public blocks are missing")?;
    let blocks: Vec<Block> = mainnet_blocks(MAINNET_BLOCKS).collect();
    readers(&blocks)?;
    filters(&blocks)?;
    serving(&blocks)?;
    drop(blocks);
    rare_address()
}
