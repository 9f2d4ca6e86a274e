//! Stands in for an instrumented node: it prints blocks 1 to 5, each with one token transfer.
//! Block 3 comes as two flash versions, of which the first has no transaction yet.

use alloy_primitives::{Address, B256, U256, keccak256};
use firehose_tracer::Tracer;
use firehose_tracer::config::{ChainConfig, Config};
use firehose_tracer::types::{
    BlockData, BlockEvent, FinalizedBlockRef, FlashBlockData, LogData, Opcode, ReceiptData, TxEvent,
};

const TOKEN: Address = Address::repeat_byte(0x70);
const SENDER: Address = Address::repeat_byte(0x51);
const RECIPIENT: Address = Address::repeat_byte(0x52);
const GAS: u64 = 50_000;

fn block(number: u64) -> BlockEvent {
    let hash = |number: u64| keccak256(number.to_be_bytes());
    let (time, parent_hash) = (1_700_000_000 + 12 * number, hash(number - 1));
    let data = BlockData { number, hash: hash(number), parent_hash, time, ..BlockData::default() };
    BlockEvent::new(data).with_finalized(FinalizedBlockRef::minimal(number.saturating_sub(2)))
}

fn transfer(tracer: &mut Tracer, amount: u8) {
    let (input, value) = ([0xa9, 0x05, 0x9c, 0xbb], B256::with_last_byte(amount));
    let topics = vec![keccak256("Transfer(address,address,uint256)"), SENDER.into_word(), RECIPIENT.into_word()];
    let (hash, to) = (B256::repeat_byte(amount), Some(TOKEN));
    tracer.on_tx_start(TxEvent { hash, from: SENDER, to, input: input.into(), gas: GAS, ..TxEvent::default() }, None);
    tracer.on_call_enter(0, Opcode::Call as u8, SENDER, TOKEN, &input, GAS, U256::ZERO);
    tracer.on_storage_change(TOKEN, RECIPIENT.into_word(), B256::ZERO, value);
    tracer.on_log(TOKEN, &topics, value.as_slice(), 0);
    tracer.on_call_exit(0, &[], GAS, None, false);
    let logs = vec![LogData { address: TOKEN, topics, data: value.into(), block_index: 0 }];
    tracer.on_tx_end(Some(&ReceiptData { status: 1, gas_used: GAS, logs, ..ReceiptData::default() }), None);
}

fn main() {
    let mut tracer = Tracer::new(Config::default());
    tracer.on_blockchain_init("traced-chain", "0.1.0", ChainConfig::new(1));
    for number in 1..=5 {
        let mut event = block(number.into());
        if number == 3 {
            tracer.on_block_start(event.clone().with_flash_block(FlashBlockData { idx: 1, is_final: false }));
            tracer.on_block_end(None);
            event = event.with_flash_block(FlashBlockData { idx: 2, is_final: true });
        }
        tracer.on_block_start(event);
        transfer(&mut tracer, number);
        tracer.on_block_end(None);
    }
}
