//! Every ERC-20 transfer. `--param tokens=0x…,0x…` narrows it to some tokens.

use weir_sdk::prelude::*;

sol! { event Transfer(address indexed from, address indexed to, uint256 value); }

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Transfers {
    block_number: u64,
    log_index: u32,
    timestamp: Timestamp,
    tx_hash: B256,
    token: Address,
    from: Address,
    to: Address,
    value: U256,
}

#[weir_sdk::plugin]
fn erc20_transfers(plugin: &mut Plugin) {
    let tokens = plugin.list_param("tokens");
    plugin.table::<Transfers>();
    plugin
        .chain()
        .on_event(|Transfer { from, to, value }, log, cx| {
            cx.emit(&Transfers {
                block_number: log.block().number(),
                log_index: log.index(),
                timestamp: log.block().timestamp(),
                tx_hash: log.transaction_hash(),
                token: log.address(),
                from,
                to,
                value,
            })
        })
        .filter(move || Ok(LogFilter::new().addresses(tokens.get()?)));
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn only_the_chosen_tokens_give_rows() -> Result {
        let [chosen, other, from, to] = [1, 2, 3, 4].map(Address::repeat_byte);
        let transfer = Transfer { from, to, value: U256::MAX };
        let mut test = Test::with_params(erc20_transfers, &[("tokens", &chosen.to_string())])?;
        let rows =
            test.block(TestBlock::new(7).event(other, &transfer).event(chosen, &transfer))?.rows::<Transfers>()?;
        let seen: Vec<_> = rows.iter().map(|row| (row.block_number, row.log_index, row.token, row.value)).collect();
        assert_eq!(seen, [(7, 1, chosen, U256::MAX)]);
        Ok(())
    }
}
