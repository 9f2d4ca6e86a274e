//! Each holder's balance of each ERC-20 token: received minus sent, since the first block read.
//! `--param tokens=0x…,0x…` narrows it to some tokens.

use foldhash::fast::FixedState;
use indexmap::IndexMap;
use weir_sdk::prelude::*;
use weir_sdk::state::Amount;

sol! { event Transfer(address indexed from, address indexed to, uint256 value); }

#[derive(Row)]
#[row(key(token, holder))]
struct Balances {
    token: Address,
    holder: Address,
    balance: BigInt,
}

const BALANCES: Sums<(Address, Address)> = Sums::new("balances");

#[weir_sdk::plugin]
fn erc20_balances(plugin: &mut Plugin) {
    let tokens = plugin.list_param("tokens");
    plugin.table::<Balances>();
    plugin.chain().select::<Transfer>().filter(move || Ok(LogFilter::new().addresses(tokens.get()?)));
    plugin.chain().on_block(|block, cx| {
        // Pools and routers move tokens many times in a block. Netting first gives each one write and one row.
        let mut changes: IndexMap<_, BigInt, _> =
            IndexMap::with_capacity_and_hasher(2 * block.logs().len(), FixedState::default());
        for (Transfer { from, to, value }, log) in block.events() {
            *changes.entry((log.address(), from)).or_default() -= value.to_bigint();
            *changes.entry((log.address(), to)).or_default() += value.to_bigint();
        }
        for ((token, holder), change) in changes {
            cx.emit(&Balances { token, holder, balance: BALANCES.add(&(token, holder), change) })?;
        }
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    fn balances(test: &mut Test, number: u64, transfers: &[(u8, u8, U256)]) -> Result<Vec<(u8, String)>> {
        let block = transfers.iter().fold(TestBlock::new(number), |block, &(from, to, value)| {
            block.event(
                Address::ZERO,
                &Transfer { from: Address::repeat_byte(from), to: Address::repeat_byte(to), value },
            )
        });
        Ok(test.block(block)?.rows::<Balances>()?.iter().map(|row| (row.holder[0], row.balance.to_string())).collect())
    }

    #[test]
    fn a_self_transfer_gives_a_zero_balance() -> Result {
        assert_eq!(balances(&mut Test::new(erc20_balances)?, 1, &[(1, 1, U256::from(5))])?, [(1, "0".into())]);
        Ok(())
    }

    #[test]
    fn balances_outgrow_256_bits_and_a_reorg_undoes_them() -> Result {
        let mut test = Test::new(erc20_balances)?;
        let twice = (U256::MAX.to_bigint() + U256::MAX.to_bigint()).to_string();
        balances(&mut test, 1, &[(1, 2, U256::MAX)])?;
        assert_eq!(balances(&mut test, 2, &[(1, 2, U256::MAX)])?, [(1, format!("-{twice}")), (2, twice)]);
        test.reorg(1)?;
        assert_eq!(balances(&mut test, 2, &[(2, 1, U256::MAX)])?, [(2, "0".into()), (1, "0".into())]);
        Ok(())
    }
}
