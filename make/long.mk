# The long runs behind docs/guarantees.md. They test the release binary, or the one that WEIR_BIN names.
LONG_TEST := WEIR_BIN=$(or $(WEIR_BIN),$(CARGO_TARGET_DIR)/release/weir) cargo test --workspace --test
LONG_RUN := $(LONG_TEST) crashes -- --nocapture

.PHONY: crashes damage limits soak

crashes damage limits soak: $(if $(WEIR_BIN),,release) plugins
crashes damage soak: sink-services

crashes:
	WEIR_KILLS=$(or $(KILLS),500) WEIR_SEED=$(or $(SEED),1) $(LONG_RUN) kills:: launched::

# One byte in STRIDE gets a flipped bit.
damage:
	WEIR_STRIDE=$(or $(STRIDE),1) $(LONG_RUN) damage:: disk:: full::

limits:
	$(LONG_TEST) node -- --nocapture --include-ignored --test-threads 1 limits::

soak:
	WEIR_MINUTES=$(or $(MINUTES),30) $(LONG_RUN) --ignored soak::
