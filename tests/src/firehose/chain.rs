//! Made-up Ethereum blocks, on any branch, and the ways to store and print them.

use std::ops::Range;
use std::path::Path;

use alloy_primitives::{B256, keccak256};
use base64::{Engine, engine::general_purpose::STANDARD};
use buffa::Message as _;
use weir_chain::evm::{Evm, PAYLOAD_TYPE, model};
use weir_firehose::{Block, dbin};
use weir_stream::{Chain, Coverage, Digest, Mark, Order, Schema, Writer};

pub const INIT: &str = "FIRE INIT 3.0 sf.ethereum.type.v2.Block\n";
pub const COMMON: [u8; 20] = [0xc0; 20];
/// It has a log in each block whose number ends in the digits of [`RARE_AT`].
pub const RARE: [u8; 20] = [0xaa; 20];
pub const RARE_AT: u64 = 7;
pub const SELECTOR: [u8; 4] = [0xa9, 0x05, 0x9c, 0xbb];

#[derive(Clone, Copy)]
pub struct Branch {
    pub name: char,
    /// Blocks below this are those of branch `a`.
    pub from: u64,
    /// How far finality is behind.
    pub depth: u64,
    pub transactions: u32,
    pub rare_every: u64,
}

pub const MAIN: Branch = Branch { name: 'a', from: 0, depth: 5, transactions: 2, rare_every: 100 };

impl Branch {
    pub fn fork(self, name: char, from: u64) -> Self {
        Self { name, from, ..self }
    }

    pub fn hash(&self, number: u64) -> B256 {
        keccak256(format!("{number}{}", if number < self.from { 'a' } else { self.name }))
    }

    pub fn id(&self, number: u64) -> String {
        const_hex::encode(self.hash(number))
    }

    /// Each transaction is one call and one ERC-20 transfer.
    pub fn model(&self, number: u64) -> model::Block {
        let hash = self.hash(number);
        let mut block = model::Block { ver: 3, number, hash: hash.to_vec(), ..Default::default() };
        let header = block.header.get_or_insert_default();
        (header.number, header.hash) = (number, hash.to_vec());
        header.parent_hash = number.checked_sub(1).map_or(B256::ZERO, |parent| self.hash(parent)).to_vec();
        header.timestamp.get_or_insert_default().seconds = 1_700_000_000 + 12 * number as i64;
        let signature = keccak256("Transfer(address,address,uint256)");
        for index in 0..self.transactions {
            let token = if index == 1 && number % self.rare_every == RARE_AT { RARE } else { COMMON }.to_vec();
            let hash = keccak256([&hash[..], &index.to_be_bytes()].concat());
            let holder = |bytes: &[u8]| B256::left_padding_from(&bytes.repeat(10)).to_vec();
            let (topics, data) =
                (vec![signature.to_vec(), holder(&hash[..2]), holder(&hash[2..4])], holder(&[hash[4]]));
            let log = model::Log { address: token.clone(), topics, data, block_index: index, ..Default::default() };
            let call = model::Call { index: 1, address: token.clone(), input: SELECTOR.into(), ..Default::default() };
            let mut transaction = model::TransactionTrace {
                index,
                hash: hash.to_vec(),
                from: log.topics[1][12..].to_vec(),
                to: token,
                status: model::TransactionTraceStatus::SUCCEEDED.into(),
                calls: vec![call],
                ..Default::default()
            };
            transaction.receipt.get_or_insert_default().logs.push(log);
            block.transaction_traces.push(transaction);
        }
        block
    }

    pub fn block(&self, number: u64) -> Block {
        Block::ethereum(self.model(number).encode_to_bytes(), Some(number.saturating_sub(self.depth))).expect("a block")
    }

    /// `FIRE BLOCK` lines.
    pub fn lines(&self, numbers: impl IntoIterator<Item = u64>) -> String {
        numbers.into_iter().map(|number| fire_line(&self.block(number))).collect()
    }

    /// Writes an uncompressed dbin file.
    pub fn write_dbin(&self, path: &Path, numbers: impl IntoIterator<Item = u64>) {
        let mut content = dbin::header(PAYLOAD_TYPE);
        numbers.into_iter().for_each(|number| dbin::put_record(&mut content, &self.block(number)));
        std::fs::write(path, content).expect("write a dbin file");
    }

    /// Commits these blocks as final.
    pub fn append(&self, writer: &mut Writer, numbers: Range<u64>) {
        append_final(writer, numbers.map(|number| self.block(number)));
    }
}

/// The 17 public mainnet blocks with traces, over and over, as a final chain from block 0.
pub fn mainnet_blocks(count: u64) -> impl Iterator<Item = Block> {
    mainnet_blocks_with(count, |_| ())
}

/// As [`mainnet_blocks`]. `change` gets each with its receipts as they were recorded.
pub fn mainnet_blocks_with(count: u64, mut change: impl FnMut(&mut model::Block)) -> impl Iterator<Item = Block> {
    let files = files_ending(&crate::shared("data/firehose/one-blocks").expect("the public blocks"), ".zst");
    let decode = |block: Block| model::Block::decode_from_slice(&block.payload.value).expect("a block");
    let mut models: Vec<_> = files.iter().flat_map(|file| read_dbin(file)).map(decode).collect();
    (0..count).map(move |number| {
        let (place, model) = (MAIN.model(number), &mut models[number as usize % files.len()]);
        (model.number, model.hash, model.header) = (number, place.hash, place.header);
        let receipts: Vec<_> = model.transaction_traces.iter().map(|it| it.receipt.clone()).collect();
        change(model);
        let block = Block::ethereum(model.encode_to_bytes(), Some(number)).expect("a block");
        model.transaction_traces.iter_mut().zip(receipts).for_each(|(it, receipt)| it.receipt = receipt);
        block
    })
}

pub fn fire_line(Block { place, payload }: &Block) -> String {
    let nanos = place.time.map_or(0, |time| time.seconds * 1_000_000_000 + i64::from(time.nanos));
    let (own, parent) = (format!("{} {}", place.num, place.id), format!("{} {}", place.parent_num, place.parent_id));
    format!("FIRE BLOCK {own} {parent} {} {nanos} {}\n", place.lib_num, STANDARD.encode(&payload.value))
}

pub fn append_final(writer: &mut Writer, blocks: impl IntoIterator<Item = Block>) {
    for Block { place, payload } in blocks {
        let time = place.time.map_or(0, |time| time.seconds * 1_000_000);
        let mark = Mark::of_block(place.num, const_hex::decode(&place.id).expect("a hex id"), time);
        let view = Evm.view(&payload.value).expect("a view");
        let sequence = writer.append(mark.clone(), payload.value, view).expect("append");
        writer.finalize(sequence + 1, &mark).expect("finalize");
    }
    writer.commit().expect("commit");
}

/// Of a stream of Ethereum blocks.
pub fn schema(first_block: u64, detail: &str, filter: &str) -> Schema {
    Schema {
        payload_type: PAYLOAD_TYPE.into(),
        order: Order::Block.into(),
        seed: Digest::of([&first_block.to_be_bytes()[..], detail.as_bytes()]).to_bytes(),
        coverage: Some(Coverage { chain_id: "1".into(), first_block, detail: detail.into(), filter: filter.into() }),
        ..Schema::default()
    }
}

/// Every block of a dbin file.
pub fn read_dbin(path: &Path) -> Vec<Block> {
    let content = std::fs::read(path).expect("read a dbin file");
    let blocks = dbin::Reader::new(&path.to_string_lossy(), &content).and_then(Iterator::collect);
    blocks.unwrap_or_else(|error| panic!("{}: {error:#}", path.display()))
}

/// The files below a folder whose names end in `suffix`, sorted.
pub fn files_ending(folder: &Path, suffix: &str) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|it| if it.is_dir() { files_ending(&it, suffix) } else { vec![it] }).collect();
    files.retain(|file| file.to_string_lossy().ends_with(suffix));
    files.sort();
    files
}
