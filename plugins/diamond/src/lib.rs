//! The tip of a diamond: one chain feeds `erc20_transfers` and `erc20_balances`, and both feed this.
//!
//! It counts each holder's transfers and sums them, beside the balance that the other plugin reports.
//! The two agree after every block, as the host never mixes one fork's transfers with another's balances.

use weir_sdk::prelude::*;
use weir_sdk::state::Amount;

#[derive(Row)]
struct Transfers {
    token: Address,
    from: Address,
    to: Address,
    value: U256,
}

#[derive(Row)]
#[row(key(token, holder))]
struct Balances {
    token: Address,
    holder: Address,
    balance: BigInt,
}

#[derive(Row)]
#[row(key(token, holder))]
struct Holders {
    token: Address,
    holder: Address,
    transfers: u64,
    net_received: BigInt,
    balance: BigInt,
}

#[derive(Stored, Default)]
struct Activity {
    transfers: u64,
    net_received: BigInt,
}

const ACTIVITY: Map<(Address, Address), Activity> = Map::new("activity");

#[weir_sdk::plugin]
fn diamond(plugin: &mut Plugin) {
    plugin.table::<Holders>();
    // Within a block, inputs come in the order declared: first the transfers, then the balances that they led to.
    plugin.input("erc20_transfers").on_row(|Transfers { token, from, to, value }, _| {
        for (holder, change) in [(from, -value.to_bigint()), (to, value.to_bigint())] {
            let Activity { transfers, net_received } = ACTIVITY.get(&(token, holder))?.unwrap_or_default();
            ACTIVITY.set(&(token, holder), &Activity { transfers: transfers + 1, net_received: net_received + change });
        }
        Ok(())
    });
    plugin.input("erc20_balances").on_row(|Balances { token, holder, balance }, cx| {
        let Activity { transfers, net_received } = ACTIVITY.get(&(token, holder))?.unwrap_or_default();
        cx.emit(&Holders { token, holder, transfers, net_received, balance })
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::Test;

    use super::*;

    #[test]
    fn a_balance_is_joined_with_the_transfers_before_it() -> Result {
        let [token, from, to] = [1, 2, 3].map(Address::repeat_byte);
        let mut test = Test::new(diamond)?;
        let transfer = || Transfers { token, from, to, value: U256::from(4) };
        test.rows("erc20_transfers", 1, &[transfer(), transfer()])?;
        let balance = Balances { token, holder: from, balance: (-8).to_bigint() };
        let rows = test.rows("erc20_balances", 1, &[balance])?.rows::<Holders>()?;
        assert_eq!((rows[0].transfers, rows[0].net_received), (2, rows[0].balance));
        Ok(())
    }
}
