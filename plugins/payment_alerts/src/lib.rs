//! Announces ERC-20 payments, and says so when a reorg voids one.
//!
//! `--param recipients=0x…,0x…` narrows it to some recipients, and `--param minimum=N` to amounts of N or more.

use weir_sdk::prelude::*;

sol! { event Transfer(address indexed from, address indexed to, uint256 value); }

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Payments {
    block_number: u64,
    log_index: u32,
    tx_hash: B256,
    token: Address,
    to: Address,
    value: U256,
}

#[derive(Row)]
struct Retractions {
    block_number: u64,
    log_index: u32,
    tx_hash: B256,
    message: String,
}

#[weir_sdk::plugin]
fn payment_alerts(plugin: &mut Plugin) {
    let recipients = plugin.list_param::<Address>("recipients");
    let minimum = plugin.optional_param::<U256>("minimum");
    plugin.table::<Payments>().notice::<Retractions>();
    plugin
        .chain()
        .on_event(move |Transfer { to, value, .. }, log, cx| {
            if value < minimum.get()?.unwrap_or_default() {
                return Ok(());
            }
            let (block_number, log_index, tx_hash) = (log.block().number(), log.index(), log.transaction_hash());
            cx.emit(&Payments { block_number, log_index, tx_hash, token: log.address(), to, value })
        })
        .filter(move || Ok(LogFilter::new().topic(2, recipients.get()?.iter().map(Address::into_word))));
    plugin.on_invalidate(|reorg, cx| {
        for Payments { block_number, log_index, tx_hash, to, value, .. } in reorg.rows()? {
            let message = format!("the payment of {value} to {to} is void");
            cx.emit(&Retractions { block_number, log_index, tx_hash, message })?;
        }
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn only_announced_payments_after_the_fork_are_retracted() -> Result {
        let [shop, other] = [1, 2].map(Address::repeat_byte);
        let mut test = Test::with_params(payment_alerts, &[("recipients", &shop.to_string()), ("minimum", "10")])?;
        for (number, to, value) in [(1, shop, 10), (2, shop, 9), (3, other, 30), (4, shop, 40)] {
            let transfer = Transfer { from: Address::ZERO, to, value: U256::from(value) };
            test.block(TestBlock::new(number).event(Address::ZERO, &transfer))?;
        }
        let notices = test.reorg(1)?.rows::<Retractions>()?;
        let messages: Vec<_> = notices.into_iter().map(|notice| notice.message).collect();
        assert_eq!(messages, [format!("the payment of 40 to {shop} is void")]);
        Ok(())
    }
}
