# What writers, readers and workers share. Keys are in the Secret `weir`: see docs/cluster.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir
data:
  ARCHIVE: s3://my-bucket/weir
  AWS_REGION: us-east-1
  QUEUE: nats://nats:4222?tls=false
  WEIR_LOG_FORMAT: json
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir-graphs
data:
  writer.toml: |
    [sources.eth]
    spec = "evm-rpc:${RPC_URL}"
    queue = "${QUEUE}"
  reader.toml: |
    [sources.eth]
    spec = [
      "node:http://${WEIR_READ_TOKEN}@weir-writer-0.weir-writer:7171/eth",
      "node:http://${WEIR_READ_TOKEN}@weir-writer-1.weir-writer:7171/eth",
    ]
