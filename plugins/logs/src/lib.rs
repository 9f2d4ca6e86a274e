//! Every log, undecoded. `--param addresses=0x…,0x…` narrows it to some contracts.

use weir_sdk::prelude::*;

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Logs {
    block_number: u64,
    log_index: u32,
    timestamp: Timestamp,
    tx_index: u32,
    tx_hash: B256,
    address: Address,
    topics: Vec<B256>,
    data: Vec<u8>,
}

#[weir_sdk::plugin]
fn logs(plugin: &mut Plugin) {
    let addresses = plugin.list_param("addresses");
    plugin.table::<Logs>();
    plugin
        .chain()
        .on_log(|log, cx| {
            cx.emit(&Logs {
                block_number: log.block().number(),
                log_index: log.index(),
                timestamp: log.block().timestamp(),
                tx_index: log.transaction_index(),
                tx_hash: log.transaction_hash(),
                address: log.address(),
                topics: log.topics().collect(),
                data: log.data().to_vec(),
            })
        })
        .filter(move || Ok(LogFilter::new().addresses(addresses.get()?)));
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn logs_keep_their_topics_and_data() -> Result {
        let topics = [B256::ZERO, B256::repeat_byte(1)];
        let block = TestBlock::new(1).log(Address::ZERO, &[], &[]).log(Address::ZERO, &topics, b"data");
        let rows = Test::new(logs)?.block(block)?.rows::<Logs>()?;
        let seen: Vec<_> = rows.into_iter().map(|row| (row.topics, row.data)).collect();
        assert_eq!(seen, [(vec![], vec![]), (topics.to_vec(), b"data".to_vec())]);
        Ok(())
    }
}
