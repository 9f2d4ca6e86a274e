"""Reads a Firehose endpoint through Pinax's generated stubs, and prints one JSON line a response."""

import argparse
import json

import grpc
from substreams_firehose.proto.generated.sf.ethereum.type.v2.type_pb2 import Block
from substreams_firehose.proto.generated.sf.firehose.v2 import firehose_pb2, firehose_pb2_grpc


def describe(packed) -> dict[str, object]:
    block = Block()
    if not packed.Unpack(block):
        raise ValueError(f"not an Ethereum block: {packed.type_url}")
    return {"number": block.number, "hash": block.hash.hex(), "parent": block.header.parent_hash.hex()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--stop", type=int, default=0)
    parser.add_argument("--cursor", default="")
    parser.add_argument("--fetch", action="store_true", help="fetch only the cursor's block")
    args = parser.parse_args()
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(args.address, options, grpc.Compression.Gzip) as channel:
        if args.fetch:
            single = firehose_pb2.SingleBlockRequest(cursor={"cursor": args.cursor})
            print(json.dumps(describe(firehose_pb2_grpc.FetchStub(channel).Block(single).block)))
            return
        request = firehose_pb2.Request(start_block_num=args.start, stop_block_num=args.stop, cursor=args.cursor)
        for response in firehose_pb2_grpc.StreamStub(channel).Blocks(request):
            step = firehose_pb2.ForkStep.Name(response.step)
            print(json.dumps({"step": step, "cursor": response.cursor, **describe(response.block)}), flush=True)


if __name__ == "__main__":
    main()
