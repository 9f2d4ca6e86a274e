// Each holder's balance of each ERC-20 token: the same rows and state as the Rust example of this name.

import { chain, event, type Hex, plugin, Sums, table } from "weir";

const Transfer = event("Transfer", { from: "address indexed", to: "address indexed", value: "uint256" });
const balances = table(
  "balances",
  { token: "address", holder: "address", balance: "bigint" },
  { key: ["token", "holder"] },
);
const totals = new Sums("balances", ["address", "address"]);

export default plugin({
  inputs: { chain: chain({ logs: [Transfer.filter()] }) },
  tables: [balances],
  *transform(batch) {
    const changes = new Map<string, { token: Hex; holder: Hex; amount: bigint }>();
    const move = (token: Hex, holder: Hex, amount: bigint): void => {
      const key = token + holder;
      const earlier = changes.get(key);
      if (earlier) earlier.amount += amount;
      else changes.set(key, { token, holder, amount });
    };
    for (const { args, log } of batch.events(Transfer)) {
      move(log.address, args.from, -args.value);
      move(log.address, args.to, args.value);
    }
    for (const { token, holder, amount } of changes.values()) {
      yield balances.row({ token, holder, balance: totals.add([token, holder], amount) });
    }
  },
});
