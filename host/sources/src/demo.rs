//! A synthetic chain with token transfers and frequent reorgs, so that weir runs with no network.
//!
//! Each block is a function of the seed, its height and its branch. Abandoned branches are shown
//! and then replaced, so the final chain is the same however often the source is restarted.

use std::time::Duration;

use alloy_primitives::{B256, U256, keccak256};
use anyhow::{Context, Result};
use tokio::time::MissedTickBehavior;
use weir_chain::evm::model::{BigInt, Block, BlockHeader, Log, TransactionReceipt, TransactionTrace};
use weir_chain::evm::model::{TransactionTraceStatus, block::DetailLevel};
use weir_chain::follow::Follower;
use weir_stream::{Activity, Phase};

use crate::evm_rpc::{MODEL_VERSION, stored, timestamp};

const FINALITY_DEPTH: u64 = 8;
const LONGEST_REORG: u64 = 3;
const GENESIS_SECONDS: u64 = 1_700_000_000;
const TOKENS: u64 = 3;
const GAS_PER_TRANSFER: u64 = 50_000;
const TRANSFER_SELECTOR: [u8; 4] = [0xa9, 0x05, 0x9c, 0xbb];
const HELP: &str = "help: the options are like demo:interval=500ms,seed=1,transfers=3,holders=8,reorgs=5";

pub struct Demo {
    seed: u64,
    interval: Duration,
    /// The most transfers in a block. Each but the first block has at least one.
    transfers: u64,
    holders: u64,
    /// One height in this many starts a branch that is abandoned. Zero is never.
    reorgs: u64,
}

/// A block's height, and where its branch left the final chain, if it did.
#[derive(Clone, Copy)]
struct Place {
    number: u64,
    fork: Option<u64>,
}

impl Demo {
    pub fn parse(options: &str) -> Result<Self> {
        let mut demo = Self { seed: 1, interval: Duration::from_millis(500), transfers: 3, holders: 8, reorgs: 5 };
        for option in options.split(',').map(str::trim).filter(|option| !option.is_empty()) {
            demo.set(option).with_context(|| format!("`{option}` is not an option of the demo source\n{HELP}"))?;
        }
        Ok(demo)
    }

    fn set(&mut self, option: &str) -> Option<()> {
        let (name, value) = option.split_once('=')?;
        let count = |most| value.parse().ok().filter(|count| (1..=most).contains(count));
        match name {
            "seed" => self.seed = value.parse().ok()?,
            "reorgs" => self.reorgs = value.parse().ok()?,
            "transfers" => self.transfers = count(100_000)?,
            "holders" => self.holders = count(u64::MAX)?,
            "interval" => {
                let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
                let number = u64::from(number.parse::<u32>().ok()?);
                self.interval = match unit {
                    "s" => Duration::from_secs(number),
                    "ms" => Duration::from_millis(number),
                    "us" => Duration::from_micros(number),
                    _ => return (number == 0).then(|| self.interval = Duration::ZERO),
                };
            }
            _ => return None,
        }
        Some(())
    }

    pub fn chain_id(&self) -> String {
        format!("synthetic-{}", self.seed)
    }

    pub async fn run(&self, follower: Follower, activity: &Activity) -> Result<()> {
        let end = follower.to().unwrap_or(u64::MAX);
        let mut ticks = tokio::time::interval(self.interval.max(Duration::from_micros(1)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A stored tip on an abandoned branch is replaced at once.
        let stored_tip = follower.tip().map(|tip| tip.number);
        let mut is_checked = false;
        for number in follower.first_open_block().. {
            let is_new = Some(number) > stored_tip;
            if is_new && !std::mem::replace(&mut is_checked, true) {
                follower.flush().await?;
                activity.enter(Phase::Running);
            }
            // No branch reaches the end, where a reader that stops would miss the undo.
            let abandoned = if is_new { number..(number + self.abandoned(number)).min(end) } else { 0..0 };
            let branch = abandoned.map(|height| Place { number: height, fork: Some(number) });
            for place in branch.chain([Place { number, fork: None }]) {
                if is_new && number <= end && !self.interval.is_zero() {
                    ticks.tick().await;
                }
                let (mut header, body) = stored(&self.block(place))?;
                header.final_number = number.checked_sub(FINALITY_DEPTH);
                let hash = header.hash.clone();
                follower.push(header, Some(body)).await?;
                follower.choose(&hash)?;
                activity.update(|report| report.upstream_head = Some(place.number.min(end)));
            }
        }
        Ok(())
    }

    /// The length of the branch that starts at this height and is then abandoned.
    fn abandoned(&self, number: u64) -> u64 {
        let draw = |what| self.draw(Place { number, fork: None }, what, 0);
        if number > 0 && draw("fork").checked_rem(self.reorgs) == Some(0) {
            1 + draw("depth") % LONGEST_REORG
        } else {
            0
        }
    }

    fn noise(&self, place: Place, what: &str, index: u64) -> B256 {
        let numbers = [self.seed, place.number, place.fork.unwrap_or_default(), index].map(u64::to_be_bytes);
        keccak256([numbers.as_flattened(), what.as_bytes()].concat())
    }

    fn draw(&self, place: Place, what: &str, index: u64) -> u64 {
        U256::from_be_bytes(self.noise(place, what, index).0).wrapping_to()
    }

    fn address(&self, what: &str, index: u64) -> B256 {
        B256::left_padding_from(&self.noise(Place { number: 0, fork: None }, what, index)[..20])
    }

    fn block(&self, place: Place) -> Block {
        let Place { number, fork } = place;
        let parent =
            number.checked_sub(1).map(|parent| Place { number: parent, fork: fork.filter(|&at| at <= parent) });
        let count = if number == 0 { 0 } else { 1 + self.draw(place, "count", 0) % self.transfers };
        let hash = self.noise(place, "block", 0).to_vec();
        let header = BlockHeader {
            number,
            hash: hash.clone(),
            parent_hash: parent.map_or(B256::ZERO, |parent| self.noise(parent, "block", 0)).to_vec(),
            coinbase: vec![0; 20],
            timestamp: timestamp(GENESIS_SECONDS.saturating_add(number.saturating_mul(12))).into(),
            gas_used: count * GAS_PER_TRANSFER,
            gas_limit: self.transfers * GAS_PER_TRANSFER,
            extra_data: b"synthetic".into(),
            ..BlockHeader::default()
        };
        Block {
            ver: MODEL_VERSION,
            detail_level: DetailLevel::DETAILLEVEL_BASE.into(),
            number,
            hash,
            header: header.into(),
            transaction_traces: (0..count).map(|index| self.transfer(place, index)).collect(),
            ..Block::default()
        }
    }

    fn transfer(&self, place: Place, index: u64) -> TransactionTrace {
        let token = self.address("token", self.draw(place, "token", index) % TOKENS);
        let [from, to] =
            ["from", "to"].map(|role| self.address("holder", self.draw(place, role, index) % self.holders));
        let value = B256::from(U256::from(1 + self.draw(place, "value", index) % 1000));
        let log = Log {
            address: token[12..].into(),
            topics: [keccak256("Transfer(address,address,uint256)"), from, to].map(|topic| topic.to_vec()).into(),
            data: value.to_vec(),
            block_index: index as u32,
            ..Log::default()
        };
        let cumulative_gas_used = (index + 1) * GAS_PER_TRANSFER;
        TransactionTrace {
            hash: self.noise(place, "transaction", index).to_vec(),
            index: index as u32,
            from: from[12..].into(),
            to: token[12..].into(),
            input: [&TRANSFER_SELECTOR[..], &to[..], &value[..]].concat(),
            value: BigInt { bytes: vec![0] }.into(),
            gas_limit: GAS_PER_TRANSFER,
            gas_used: GAS_PER_TRANSFER,
            status: TransactionTraceStatus::SUCCEEDED.into(),
            receipt: TransactionReceipt { cumulative_gas_used, logs: vec![log], ..Default::default() }.into(),
            ..TransactionTrace::default()
        }
    }
}
