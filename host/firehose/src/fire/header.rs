//! The JSON that ends a transaction's line and a block's.

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;
use weir_chain::evm::model::{BlockHeader, Log, Uint64Array};

use super::words::{big_int, hex};

struct Hex(Vec<u8>);

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Option::<&str>::deserialize(deserializer)?.unwrap_or_default();
        hex(text.as_bytes()).map(Self).ok_or_else(|| D::Error::custom("a value is not hex"))
    }
}

#[derive(Deserialize)]
struct ReceiptLog {
    address: Hex,
    topics: Option<Vec<Hex>>,
    data: Hex,
}

pub fn receipt_logs(json: &[u8]) -> Result<Vec<Log>> {
    let logs: Option<Vec<ReceiptLog>> = serde_json::from_slice(json).context("its logs are not valid")?;
    let log = |(index, log): (u32, ReceiptLog)| Log {
        address: log.address.0,
        topics: log.topics.into_iter().flatten().map(|topic| topic.0).collect(),
        data: log.data.0,
        index,
        ..Log::default()
    };
    Ok((0..).zip(logs.into_iter().flatten()).map(log).collect())
}

pub struct Ending {
    pub header: BlockHeader,
    pub uncles: Vec<BlockHeader>,
    pub finalized: Option<u64>,
}

pub fn ending(json: &[u8]) -> Result<Ending> {
    let value: Value = serde_json::from_slice(json).context("its JSON is not valid")?;
    let object = Object(&value);
    let mut own = header(Object(object.get("header").context("it has no header")?))?;
    own.total_difficulty = big_int(object.bytes("totalDifficulty")?);
    let uncles = list(object.get("uncles"))?.iter().map(|uncle| header(Object(uncle))).collect::<Result<_>>()?;
    let is_finalized = !object.bytes("finalizedBlockHash")?.is_empty();
    Ok(Ending { header: own, uncles, finalized: is_finalized.then_some(object.number("finalizedBlockNum")?) })
}

fn header(json: Object<'_>) -> Result<BlockHeader> {
    let mut header = BlockHeader {
        parent_hash: json.bytes("parentHash")?,
        uncle_hash: json.bytes("sha3Uncles")?,
        coinbase: json.bytes("miner")?,
        state_root: json.bytes("stateRoot")?,
        transactions_root: json.bytes("transactionsRoot")?,
        receipt_root: json.bytes("receiptsRoot")?,
        logs_bloom: json.bytes("logsBloom")?,
        difficulty: big_int(json.bytes("difficulty")?),
        number: json.number("number")?,
        gas_limit: json.number("gasLimit")?,
        gas_used: json.number("gasUsed")?,
        extra_data: json.bytes("extraData")?,
        mix_hash: json.bytes("mixHash")?,
        nonce: json.number("nonce")?,
        hash: json.bytes("hash")?,
        base_fee_per_gas: big_int(json.bytes("baseFeePerGas")?),
        withdrawals_root: json.bytes("withdrawalsRoot")?,
        blob_gas_used: json.read("blobGasUsed", quantity)?,
        excess_blob_gas: json.read("excessBlobGas", quantity)?,
        parent_beacon_root: json.read("parentBeaconBlockRoot", data)?,
        ..BlockHeader::default()
    };
    header.timestamp.get_or_insert_default().seconds = json.number("timestamp")? as i64;
    for row in list(json.get("txDependency"))? {
        let val =
            list(Some(row))?.iter().map(quantity).collect::<Option<_>>().context("`txDependency` is not valid")?;
        header.tx_dependency.get_or_insert_default().val.push(Uint64Array { val });
    }
    Ok(header)
}

/// Keys match in any letter case, and null is the same as absent.
#[derive(Clone, Copy)]
struct Object<'a>(&'a Value);

impl<'a> Object<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        let (_, value) = self.0.as_object()?.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?;
        Some(value).filter(|value| !value.is_null())
    }

    fn read<T>(self, key: &str, parse: fn(&Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key).map(|value| parse(value).with_context(|| format!("`{key}` is not valid"))).transpose()
    }

    fn bytes(self, key: &str) -> Result<Vec<u8>> {
        self.read(key, data).map(Option::unwrap_or_default)
    }

    fn number(self, key: &str) -> Result<u64> {
        self.read(key, quantity).map(Option::unwrap_or_default)
    }
}

fn list(value: Option<&Value>) -> Result<&[Value]> {
    match value {
        None | Some(Value::Null) => Ok(&[]),
        Some(value) => Ok(value.as_array().context("its JSON has something else where a list belongs")?),
    }
}

fn data(value: &Value) -> Option<Vec<u8>> {
    hex(value.as_str()?.as_bytes())
}

fn quantity(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok())
}
