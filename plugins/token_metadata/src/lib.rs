//! Reads each ERC-20 token's symbol and decimals, at the first block in which it moves.
//! `--param tokens=0x…,0x…` narrows it to some tokens.

use weir_sdk::eth_call::CallError;
use weir_sdk::prelude::*;

sol! {
    event Transfer(address indexed from, address indexed to, uint256 value);
    function symbol() returns (string);
    function decimals() returns (uint8);
}

/// Both functions are optional in ERC-20.
#[derive(Row)]
#[row(key(token))]
struct Tokens {
    token: Address,
    first_block: u64,
    symbol: Option<String>,
    decimals: Option<u8>,
}

const SEEN: Map<Address, ()> = Map::new("seen");

/// Some early tokens, such as MKR, return a `bytes32`.
fn symbol_text(answer: Result<String, CallError>) -> Option<String> {
    match answer {
        Ok(text) => Some(text),
        Err(CallError::Unexpected(word)) if word.len() == 32 => {
            str::from_utf8(&word).ok().map(|text| text.trim_end_matches('\0').into())
        }
        Err(_) => None,
    }
}

#[weir_sdk::plugin]
fn token_metadata(plugin: &mut Plugin) {
    let tokens = plugin.list_param("tokens");
    let chain = plugin.table::<Tokens>().uses_eth_call().chain();
    chain.select::<Transfer>().filter(move || Ok(LogFilter::new().addresses(tokens.get()?)));
    chain.on_block(|block, cx| {
        let mut batch = eth_call::Batch::new();
        let mut asked = Vec::new();
        for token in block.events::<Transfer>().map(|(_, log)| log.address()) {
            if !SEEN.contains(&token) {
                SEEN.set(&token, &());
                asked.push((token, batch.add(token, &symbolCall), batch.add(token, &decimalsCall)));
            }
        }
        let mut answers = batch.run();
        for (token, symbol, decimals) in asked {
            let (symbol, decimals) = (symbol_text(answers.take(symbol)), answers.take(decimals).ok());
            cx.emit(&Tokens { token, first_block: block.number(), symbol, decimals })?;
        }
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn each_token_is_asked_once_and_a_revert_gives_null() -> Result {
        let [usdc, bare] = [1, 2].map(Address::repeat_byte);
        let transfer = Transfer { from: usdc, to: bare, value: U256::ONE };
        let block =
            |number| TestBlock::new(number).event(usdc, &transfer).event(bare, &transfer).event(usdc, &transfer);
        let mut test = Test::new(token_metadata)?;
        test.answer(usdc, &symbolCall, &"USDC".into()).answer(usdc, &decimalsCall, &6);
        let rows = test.block(block(1))?.rows::<Tokens>()?;
        let seen: Vec<_> = rows.iter().map(|row| (row.symbol.as_deref(), row.decimals)).collect();
        assert_eq!(seen, [(Some("USDC"), Some(6)), (None, None)]);
        assert!(test.block(block(2))?.is_empty());
        Ok(())
    }

    #[test]
    fn a_bytes32_symbol_is_read_as_text() {
        let word = B256::right_padding_from(b"MKR");
        assert_eq!(symbol_text(Err(CallError::Unexpected(word.into()))).as_deref(), Some("MKR"));
    }
}
