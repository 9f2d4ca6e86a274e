//! Which chain a source follows, and the check that an endpoint serves that one.

use tokio::time::Instant;
use weir_stream::{BlockRef, Stream};

use super::endpoint::{Answer, Call, Endpoint, Fault, Reply};
use super::hex::{Hash, Quantity};
use super::json::Header;
use super::transport::MAX_REPLY_BYTES;

pub const HELP: &str = "help: check the URL. After a fork of final blocks, `weir source rewind` to before it. \
    After a reset of a dev chain, `weir source remove` the source, or use another --data-dir";

/// What is not yet known is learnt from the first endpoint that answers.
#[derive(Clone, Default)]
pub struct Identity {
    pub chain_id: Option<u64>,
    /// Tells apart two dev chains with one id, before any block is final.
    pub genesis: Option<Hash>,
    /// An endpoint must agree with their final blocks.
    pub streams: Vec<Stream>,
}

pub enum Verdict {
    Right,
    Wrong(String),
    /// The endpoint did not answer.
    Unknown,
}

pub async fn verify(endpoint: &Endpoint, identity: &parking_lot::Mutex<Identity>) -> Verdict {
    check(endpoint, identity).await.unwrap_or(Verdict::Unknown)
}

async fn check(endpoint: &Endpoint, identity: &parking_lot::Mutex<Identity>) -> Option<Verdict> {
    let chain_id = match ask::<Quantity>(endpoint, Call::new("eth_chainId", "")).await? {
        Ok(Some(Quantity(id))) => id,
        other => {
            let reason = other.err().map_or_else(|| "null".into(), |refusal| refusal.text);
            endpoint.health.lock().fail(Instant::now(), format!("eth_chainId failed: {reason}"), None);
            return None;
        }
    };
    let expected = *identity.lock().chain_id.get_or_insert(chain_id);
    if chain_id != expected {
        return Some(Verdict::Wrong(format!("it serves chain {chain_id}, and the source follows chain {expected}")));
    }
    let hash_at = async |number| {
        let header = ask::<Header>(endpoint, Call::block_at(number, false)).await?.ok().flatten();
        Some(header.filter(|header| header.number.0 == number).map(|header| header.hash))
    };
    // Providers of a chain that was restarted disagree on its genesis, so a final block is the better witness.
    let last_final = identity.lock().streams.iter().filter_map(last_final).max_by_key(|block| block.number);
    if let Some(BlockRef { number, hash }) = last_final
        && let Some(theirs) = hash_at(number).await?
    {
        return Some(match theirs.0[..] == hash {
            true => Verdict::Right,
            false => Verdict::Wrong(format!("its block {number} is not the stored one, which is final")),
        });
    }
    Some(match hash_at(0).await? {
        Some(genesis) if *identity.lock().genesis.get_or_insert(genesis) != genesis => {
            Verdict::Wrong(format!("it has chain id {chain_id} but another genesis block, as after a reset"))
        }
        _ => Verdict::Right,
    })
}

fn last_final(stream: &Stream) -> Option<BlockRef> {
    stream.status().finality.mark.block.clone()
}

async fn ask<T: Reply>(endpoint: &Endpoint, call: Call) -> Option<Answer<T>> {
    match endpoint.exchange(&[&call], MAX_REPLY_BYTES).await {
        Ok(mut exchange) => exchange.answers.pop().flatten(),
        Err(Fault::Refused(refusal)) => Some(Err(refusal)),
        Err(Fault::Wait | Fault::Failed(_)) => None,
    }
}
