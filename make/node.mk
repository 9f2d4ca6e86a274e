# The demo and the long simulation.

.PHONY: simulate

# A chain that forks every few blocks. It starts afresh each time, so that the forks are seen live.
demo: plugins
	cargo build --workspace --bin weir
	rm -rf target/demo
	$(CARGO_TARGET_DIR)/debug/weir run target/plugins/erc20_transfers.wasm \
		--source demo:interval=300ms --to $(or $(BLOCKS),40) --data-dir target/demo

simulate:
	WEIR_SEEDS=$(or $(SEEDS),0..20000) cargo test --workspace --test simulation -- --nocapture
