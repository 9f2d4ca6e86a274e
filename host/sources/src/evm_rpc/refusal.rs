//! What a JSON-RPC error means. Providers share codes between causes, so the words decide.

use std::fmt;
use std::time::Duration;

use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Too many calls. The same one will do later.
    Quota,
    /// Too many calls in one request.
    Batch,
    /// Too wide a range, or too large a result.
    TooMuch,
    NoMethod,
    /// The chain has no block at that height.
    SkippedHeight,
    /// This node lacks the block: it is behind, or the block was orphaned.
    NoBlock,
    /// This node has pruned the state that a call needs.
    NoState,
    /// The call ran, and the contract failed it.
    Reverted,
    Unknown,
}

/// Tried in order, so that a specific phrase comes before a word that other causes use too.
const PHRASES: &[(Cause, &[&str])] = &[
    // What follows is the contract's own text.
    (Cause::Reverted, &["execution reverted", "transaction: revert"]),
    (Cause::SkippedHeight, &["null round"]),
    (Cause::NoState, &["missing trie node", "historical state", "state is not available", "state not available"]),
    (Cause::NoState, &["state histories", "state unavailable", "is pruned", "state already discarded"]),
    (Cause::NoState, &["no state available", "no historical rpc", "trie does not"]),
    (Cause::Reverted, &["revert", "invalid opcode", "bad instruction", "invalid jump", "bad jump", "out of gas"]),
    (Cause::Reverted, &["stack underflow", "stack limit reached", "out of stack", "evm error"]),
    (Cause::Reverted, &["return data out of bounds", "gas uint64 overflow"]),
    (Cause::NoBlock, &["beyond current head", "unknown block", "header not found", "block not found"]),
    (Cause::NoBlock, &["header for hash not found", "not currently canonical", "after last accepted block"]),
    (Cause::NoBlock, &["could not find block", "cannot query unfinalized", "greater than latest", "cannot be found"]),
    (Cause::NoBlock, &["height must be less than or equal", "height is not available"]),
    (Cause::TooMuch, &["block range", "blocks range", "response size", "query returned more"]),
    (Cause::Quota, &["rate limit", "rate-limit", "ratelimit", "request rate", "rate exceeded", "too many requests"]),
    (Cause::Quota, &["quota", "request count", "request limit", "per second", "compute unit", "capacity", "credits"]),
    (Cause::Quota, &["requests limited to", "too much load", "no server available", "reached the free tier"]),
    (Cause::Batch, &["batch"]),
    (Cause::TooMuch, &["range", "results", "too large", "too big", "too wide", "too many", "more than", "size"]),
    (Cause::TooMuch, &["timeout", "timed out", "blocks", " logs", "exceeds limit", "getlogs is limited"]),
    (Cause::Quota, &["upgrade your tier", "limit for your current plan"]),
    (Cause::NoMethod, &["method not", "does not exist", "not supported", "unsupported", "not whitelisted"]),
    (Cause::NoMethod, &["not allowed to access method", "not included in your current plan"]),
];

#[derive(Debug, Clone)]
pub struct Refusal {
    pub cause: Cause,
    /// It holds no secret.
    pub text: String,
    /// The error's own `data`.
    pub data: Value,
}

impl Refusal {
    pub fn new(cause: Cause, text: String) -> Self {
        Self { cause, text, data: Value::Null }
    }

    /// `scrub` removes the secrets that the provider may have echoed.
    pub fn of(mut error: Value, scrub: impl Fn(&str) -> String) -> Self {
        let data = error.get_mut("data").map(Value::take).unwrap_or_default();
        let code = error["code"].as_i64();
        let mut text = error["message"].as_str().or(error.as_str()).unwrap_or("an error").to_owned();
        if !data.is_null() {
            text = format!("{text}: {}", data.as_str().map_or_else(|| data.to_string(), String::from));
        }
        let lower = text.to_lowercase();
        let by_phrase = PHRASES.iter().find(|(_, phrases)| phrases.iter().any(|phrase| lower.contains(phrase)));
        let cause = match (code, by_phrase) {
            (Some(3), _) => Cause::Reverted,
            (Some(12), _) => Cause::SkippedHeight,
            (Some(429), _) => Cause::Quota,
            (Some(-32601), _) => Cause::NoMethod,
            (_, Some((cause, _))) => *cause,
            (Some(-32614), _) => Cause::TooMuch,
            _ => Cause::Unknown,
        };
        let code = code.map(|code| format!(" (code {code})")).unwrap_or_default();
        Self { cause, text: format!("{:.300}{code}", scrub(&text)), data }
    }

    /// How long the provider asks us to wait, where it says so in the body.
    pub fn backoff(&self) -> Option<Duration> {
        let seconds = self.data["rate"]["backoff_seconds"].as_f64().or(self.data["backoff_seconds"].as_f64())?;
        Duration::try_from_secs_f64(seconds).ok()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Refusal {}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_code_is_told_apart_by_its_words() {
        for (code, message, data, cause) in [
            (-32005, "query returned more than 10000 results", json!(null), Cause::TooMuch),
            (-32005, "daily request count exceeded, request rate limited", json!(null), Cause::Quota),
            (-32005, "limit exceeded", json!({"details": "block range is too wide"}), Cause::TooMuch),
            (-32005, "limit exceeded", json!(null), Cause::Unknown),
            (-32600, "on this plan eth_getLogs requests may have up to a 10 block range", json!(null), Cause::TooMuch),
            (-32600, "batch too large", json!(null), Cause::Batch),
            (-32602, "block range extends beyond current head block", json!(null), Cause::NoBlock),
            (-32000, "missing trie node 00ab (path )", json!(null), Cause::NoState),
            (3, "execution reverted: rate limit", json!("0x08c379a0"), Cause::Reverted),
            (-32000, "execution reverted: historical state", json!(null), Cause::Reverted),
            (-32015, "VM execution error.", json!("Bad instruction fe"), Cause::Reverted),
            (-32015, "VM execution error.", json!("Out of stack 1/1024"), Cause::Reverted),
            (-32000, "stack limit reached 1024 (1023)", json!(null), Cause::Reverted),
            (-32003, "EVM error: InvalidJump", json!(null), Cause::Reverted),
            (-32002, "No state available for block 0x00ab", json!(null), Cause::NoState),
            (-32000, "cannot query unfinalized data", json!(null), Cause::NoBlock),
            (-32000, "One of the blocks specified in filter cannot be found", json!(null), Cause::NoBlock),
            (-32000, "requested too many blocks from 1 to 9000, maximum is set to 2048", json!(null), Cause::TooMuch),
            (-32000, "logs matched by query exceeds limit of 10000", json!(null), Cause::TooMuch),
            (-32000, "query must be smaller than size 1024", json!(null), Cause::TooMuch),
            (-32000, "please limit the query to at most 1000 blocks", json!(null), Cause::TooMuch),
            (-32000, "the server is under too much load", json!(null), Cause::Quota),
        ] {
            let error = json!({"code": code, "message": message, "data": data});
            assert_eq!(Refusal::of(error, str::to_owned).cause, cause, "{message}");
        }
    }
}
