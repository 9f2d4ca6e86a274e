//! Finding the events in the files that ABIs come in.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use alloy_json_abi::Event;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

const MAX_BYTES: u64 = 64 << 20;
const FORMS: &str = "help: pass a JSON array of ABI items, a Hardhat or Foundry artifact, or an Etherscan reply";

pub fn events(path: &Path) -> Result<Vec<Event>> {
    let mut text = String::new();
    File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(|error| anyhow!("{error}\n{FORMS}, in UTF-8"))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
    let document = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    // Only events are parsed, so an odd function or error does no harm.
    let items = items(document.map_err(|error| anyhow!("it is not JSON: {error}\n{FORMS}"))?)?;
    let parse = |(mut item, number): (Value, usize)| {
        item["anonymous"] = item["anonymous"].as_bool().unwrap_or(false).into();
        let event: Event =
            serde_json::from_str(&item.to_string()).with_context(|| format!("item {number} is not a valid event"))?;
        ensure!(!event.name.is_empty(), "item {number} is an event with no name");
        Ok(event)
    };
    items.into_iter().zip(1..).filter(|(item, _)| item["type"] == "event").map(parse).collect()
}

fn items(mut document: Value) -> Result<Vec<Value>> {
    let wrapped = ["/abi", "/result/0/ABI", "/result", "/output/abi"];
    if let Some(inner) = wrapped.into_iter().find_map(|place| document.pointer_mut(place).map(Value::take)) {
        return items(inner);
    }
    match document {
        Value::Array(items) if items.iter().all(Value::is_object) => Ok(items),
        Value::String(text) if text.contains("not verified") && !text.starts_with('[') => bail!(
            "the explorer has no ABI for this contract, as its source is not verified\n\
             help: get the ABI from the contract's authors, or from its build"
        ),
        Value::String(text) => match serde_json::from_str(&text) {
            Ok(inner) => items(inner),
            Err(_) => {
                bail!("it holds the message {:?} instead of an ABI\n{FORMS}", &text[..text.floor_char_boundary(200)])
            }
        },
        _ => bail!("it holds no ABI\n{FORMS}"),
    }
}
