//! A made-up block with one log of each event, so that a new project's test has something to run on.

use alloy_dyn_abi::{DynSolType, DynSolValue};
use alloy_primitives::{Address, B256, Function, I256, U256, keccak256};
use anyhow::Result;
use buffa::Message as _;
use weir_chain::evm::PAYLOAD_TYPE;
use weir_chain::evm::model::{Block, BlockHeader, Log, TransactionReceipt, TransactionTrace, TransactionTraceStatus};
use weir_stream::{Coverage, Digest, Mark, Message, Order, Schema};

use super::{Contract, Event, Kind};
use crate::fixture::Fixture;

pub const ARRAY_LENGTH: usize = 2;
const SECONDS: i64 = 1_700_000_000;

/// Counts, so that no two values are alike.
struct Values(u8);

impl Values {
    fn next(&mut self, kind: &Kind) -> DynSolValue {
        match kind {
            Kind::Scalar(scalar) => self.scalar(scalar),
            Kind::Array(item, None) => DynSolValue::Array((0..ARRAY_LENGTH).map(|_| self.next(item)).collect()),
            Kind::Array(item, Some(length)) => DynSolValue::FixedArray((0..*length).map(|_| self.next(item)).collect()),
            Kind::Struct(inner) => {
                DynSolValue::Tuple(inner.fields.iter().map(|field| self.next(&field.kind)).collect())
            }
        }
    }

    fn scalar(&mut self, scalar: &DynSolType) -> DynSolValue {
        self.0 = self.0 % 127 + 1;
        let number = self.0;
        match *scalar {
            DynSolType::Bool => DynSolValue::Bool(number % 2 == 1),
            DynSolType::Int(bits) => DynSolValue::Int(-I256::from_raw(U256::from(number)), bits),
            DynSolType::Uint(bits) => DynSolValue::Uint(U256::from(number), bits),
            DynSolType::FixedBytes(size) => {
                DynSolValue::FixedBytes(B256::right_padding_from(&vec![number; size]), size)
            }
            DynSolType::Address => DynSolValue::Address(Address::repeat_byte(number)),
            DynSolType::Function => DynSolValue::Function(Function::repeat_byte(number)),
            DynSolType::String => DynSolValue::String(format!("sample № {number}")),
            _ => DynSolValue::Bytes(vec![number; 3]),
        }
    }

    fn log(&mut self, event: &Event, address: Address, index: u32) -> Log {
        let (mut topics, mut data) = (vec![event.topic.to_vec()], Vec::new());
        for field in &event.fields {
            let value = self.next(&field.kind);
            match field.is_indexed {
                true => topics.push(value.as_word().unwrap_or_else(|| keccak256(value.abi_encode_packed())).to_vec()),
                false => data.push(value),
            }
        }
        let data = DynSolValue::Tuple(data).abi_encode_params();
        Log { address: address.to_vec(), topics, data, index, block_index: index, ..Log::default() }
    }
}

pub fn sample(contract: &Contract) -> Result<Fixture> {
    let address = contract.addresses.first().copied().unwrap_or(Address::repeat_byte(0xcc));
    let mut values = Values(0);
    let logs = contract.events.iter().zip(0..).map(|(event, index)| values.log(event, address, index)).collect();
    let (number, hash) = (contract.start_block.unwrap_or(1), keccak256("sample block").to_vec());
    let transaction = TransactionTrace {
        hash: keccak256("sample transaction").to_vec(),
        from: vec![0; 20],
        to: address.to_vec(),
        status: TransactionTraceStatus::SUCCEEDED.into(),
        receipt: TransactionReceipt { logs, ..Default::default() }.into(),
        ..Default::default()
    };
    let mut header = BlockHeader {
        number,
        hash: hash.clone(),
        parent_hash: vec![0; 32],
        coinbase: vec![0; 20],
        ..Default::default()
    };
    header.timestamp.get_or_insert_default().seconds = SECONDS;
    let block = Block {
        number,
        hash: hash.clone(),
        header: header.into(),
        transaction_traces: vec![transaction],
        ..Default::default()
    };
    let coverage =
        Coverage { chain_id: "synthetic".into(), first_block: number, detail: "full".into(), ..Default::default() };
    let schema = Schema {
        payload_type: PAYLOAD_TYPE.into(),
        order: Order::Block.into(),
        coverage: Some(coverage),
        ..Default::default()
    };
    let mut fixture = Fixture::new(schema);
    let (mark, payload) = (Mark::of_block(number, hash, SECONDS * 1_000_000), block.encode_to_vec().into());
    fixture.push(Message { sequence: 0, mark, digest: Digest::default(), payload, view: Default::default() })?;
    Ok(fixture)
}
