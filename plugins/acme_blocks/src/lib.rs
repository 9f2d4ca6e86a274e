//! Reads a chain that weir knows nothing of. Each block comes as the protobuf that its node printed,
//! which a real plugin would decode with that chain's generated types.

use weir_sdk::prelude::*;

#[derive(Row)]
struct Blocks {
    size: u64,
    start: Vec<u8>,
}

#[weir_sdk::plugin]
fn acme_blocks(plugin: &mut Plugin) {
    plugin.table::<Blocks>();
    plugin.chain().on_payload("sf.acme.type.v1.Block", |payload, cx| {
        cx.emit(&Blocks { size: payload.len() as u64, start: payload[..payload.len().min(8)].to_vec() })
    });
}
