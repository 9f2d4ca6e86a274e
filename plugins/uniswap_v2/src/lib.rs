//! Follows every pair that the Uniswap V2 factory at `--param factory=0x…` creates.
//!
//! Start at or before the factory's first block: a pair created earlier is not known.

use weir_sdk::prelude::*;
use weir_sdk::primitives::aliases::U112;

sol! {
    event PairCreated(address indexed token0, address indexed token1, address pair, uint256 count);
    event Swap(
        address indexed sender, uint256 amount0In, uint256 amount1In,
        uint256 amount0Out, uint256 amount1Out, address indexed to
    );
    event Sync(uint112 reserve0, uint112 reserve1);
}

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Pairs {
    block_number: u64,
    log_index: u32,
    pair: Address,
    token0: Address,
    token1: Address,
}

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Swaps {
    block_number: u64,
    log_index: u32,
    tx_hash: B256,
    pair: Address,
    token0: Address,
    token1: Address,
    sender: Address,
    to: Address,
    amount0_in: U256,
    amount1_in: U256,
    amount0_out: U256,
    amount1_out: U256,
}

#[derive(Row)]
#[row(key(pair))]
struct Reserves {
    pair: Address,
    reserve0: U112,
    reserve1: U112,
}

/// Each pair's two tokens.
const PAIRS: Map<Address, (Address, Address)> = Map::new("pairs");

#[weir_sdk::plugin]
fn uniswap_v2(plugin: &mut Plugin) {
    let factory = plugin.param("factory");
    let chain = plugin.table::<Pairs>().table::<Swaps>().table::<Reserves>().chain();
    chain
        .on_factory_event(PAIRS, |PairCreated { token0, token1, pair, .. }, log, cx| {
            cx.emit(&Pairs { block_number: log.block().number(), log_index: log.index(), pair, token0, token1 })?;
            Ok((pair, (token0, token1)))
        })
        .filter(move || Ok(LogFilter::new().addresses([factory.get()?])));
    chain.on_child_event(PAIRS, |swap: Swap, (token0, token1), log, cx| {
        cx.emit(&Swaps {
            block_number: log.block().number(),
            log_index: log.index(),
            tx_hash: log.transaction_hash(),
            pair: log.address(),
            token0,
            token1,
            sender: swap.sender,
            to: swap.to,
            amount0_in: swap.amount0In,
            amount1_in: swap.amount1In,
            amount0_out: swap.amount0Out,
            amount1_out: swap.amount1Out,
        })
    });
    chain.on_child_event(PAIRS, |Sync { reserve0, reserve1 }, _, log, cx| {
        cx.emit(&Reserves { pair: log.address(), reserve0, reserve1 })
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn p8_a_pair_is_followed_from_its_creating_block_until_a_reorg_undoes_it() -> Result {
        let [factory, rival, pair, rival_pair] = [1, 2, 3, 4].map(Address::repeat_byte);
        let created = |pair| PairCreated { token0: Address::ZERO, token1: Address::ZERO, pair, count: U256::ONE };
        let sync = |reserve: u8| Sync { reserve0: U112::from(reserve), reserve1: U112::ZERO };
        let mut test = Test::with_params(uniswap_v2, &[("factory", &factory.to_string())])?;
        let block = TestBlock::new(1).event(pair, &sync(1)).event(factory, &created(pair)).event(pair, &sync(2));
        let output = test.block(block.event(rival, &created(rival_pair)).event(rival_pair, &sync(3)))?;
        assert_eq!(output.rows::<Pairs>()?.len(), 1);
        assert_eq!(output.rows::<Reserves>()?.iter().map(|row| row.reserve0.to()).collect::<Vec<u8>>(), [1, 2]);
        test.reorg(0)?;
        assert!(test.block(TestBlock::new(1).event(pair, &sync(4)))?.is_empty());
        Ok(())
    }
}
