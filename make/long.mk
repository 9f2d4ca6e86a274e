# The long runs behind docs/guarantees.md. They test the release binary, or the one that WEIR_BIN names.
LONG_RUN := WEIR_BIN=$(or $(WEIR_BIN),$(CARGO_TARGET_DIR)/release/weir) cargo test --workspace --test crashes -- --nocapture

.PHONY: crashes damage soak

crashes damage soak: $(if $(WEIR_BIN),,release) plugins
crashes soak: sink-services

crashes:
	WEIR_KILLS=$(or $(KILLS),500) WEIR_SEED=$(or $(SEED),1) $(LONG_RUN) kills::

# One byte in STRIDE gets a flipped bit.
damage:
	WEIR_STRIDE=$(or $(STRIDE),1) $(LONG_RUN) damage:: disk::

soak:
	WEIR_MINUTES=$(or $(MINUTES),30) $(LONG_RUN) --ignored soak::
