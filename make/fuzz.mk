# Fuzzing with cargo-fuzz. No sanitizer is used, since those need a nightly compiler.
CARGO_FUZZ_VERSION := 0.13.2
CARGO_FUZZ_HOME := $(WEIR_TOOLS)/cargo-fuzz-$(CARGO_FUZZ_VERSION)
FUZZ_TARGETS ?= $(shell sed -n 's/.*Target { name: "\([^"]*\)".*/\1/p' fuzz/src/lib.rs)
FUZZ_SECONDS ?= 60
FUZZ_WORK := $(CARGO_TARGET_DIR)/fuzz
FUZZ_PUBLIC := ../shared/data/firehose
FUZZ_SEEDS_fire := $(wildcard $(FUZZ_PUBLIC)/dmlog/*.dmlog)
FUZZ_SEEDS_dbin := $(wildcard $(FUZZ_PUBLIC)/one-blocks-legacy/*.dbin)

.PHONY: fuzz

# Each target's corpus is kept for the next run, and an input that fails is left in fuzz/artifacts.
fuzz: $(addprefix fuzz-,$(FUZZ_TARGETS))

# Without the system's certificates to load, a SPEC is read far faster.
fuzz-%: $(CARGO_FUZZ_HOME)/bin/cargo-fuzz
	mkdir -p $(FUZZ_WORK)/$* $(FUZZ_WORK)/empty
	$(if $(FUZZ_SEEDS_$*),@find $(FUZZ_SEEDS_$*) -size -32k -exec cp -t $(FUZZ_WORK)/$* {} +)
	cd fuzz && SSL_CERT_FILE=/dev/null SSL_CERT_DIR=$(FUZZ_WORK)/empty WEIR_FUZZ_TARGET=$* WEIR_FUZZ_CORPUS=$(FUZZ_WORK)/$* $< run --sanitizer none --codegen-units 16 \
		--features libfuzzer --target-dir $(FUZZ_WORK)/build parser $(FUZZ_WORK)/$* -- \
		-max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=1024 \
		-verbosity=0 -print_funcs=0 -print_final_stats=1

$(CARGO_FUZZ_HOME)/bin/cargo-fuzz:
	cargo install --locked --debug --root $(CARGO_FUZZ_HOME) cargo-fuzz@$(CARGO_FUZZ_VERSION)
