// Every ERC-20 transfer. `--param tokens=0x…,0x…` narrows it to some tokens.

import { chain, event, plugin, table } from "weir";

const Transfer = event("Transfer", { from: "address indexed", to: "address indexed", value: "uint256" });

const transfers = table(
  "transfers",
  {
    block_number: "uint64",
    log_index: "uint32",
    timestamp: "timestamp",
    tx_hash: "bytes",
    token: "address",
    from: "address",
    to: "address",
    value: "uint256",
  },
  { unique: ["block_number", "log_index"] },
);

export default plugin({
  params: ["tokens"],
  inputs: { chain: chain(({ tokens }) => ({ logs: [Transfer.filter({ addresses: tokens?.split(",") ?? [] })] })) },
  tables: [transfers],
  *transform(batch) {
    for (const { args, log } of batch.events(Transfer)) {
      yield transfers.row({
        block_number: log.block.number,
        log_index: log.index,
        timestamp: log.block.timestamp,
        tx_hash: log.transactionHash,
        token: log.address,
        from: args.from,
        to: args.to,
        value: args.value,
      });
    }
  },
});
