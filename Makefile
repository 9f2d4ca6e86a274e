# Each target sets up what it needs. Builds and installed programs stay outside the checkout.
export CARGO_TARGET_DIR ?= $(HOME)/.cache/weir/target
export WEIR_TOOLS ?= $(HOME)/.cache/weir/tools

IS_ROOT := $(filter 0,$(shell id -u))
APT := $(if $(IS_ROOT),,sudo) apt-get -q

WORKSPACES := . plugin-sdk plugins
EXAMPLES := $(CARGO_TARGET_DIR)/wasm32-wasip2/plugin

.PHONY: build release plugins demo services test lint format bench

build:
	cargo build --workspace

release:
	cargo build --workspace --release

plugins:
	@rustup target list --installed | grep -qx wasm32-wasip2 || rustup target add wasm32-wasip2
	cargo build --manifest-path plugins/Cargo.toml --workspace --target wasm32-wasip2 --profile plugin
	mkdir -p target/plugins
	cp $(EXAMPLES)/*.wasm target/plugins/

test: build plugins services
	for workspace in $(WORKSPACES); do \
		cargo test --manifest-path $$workspace/Cargo.toml --workspace --no-fail-fast || exit; \
	done

lint:
	for workspace in $(WORKSPACES); do \
		cargo fmt --manifest-path $$workspace/Cargo.toml --all --check && \
		cargo clippy --manifest-path $$workspace/Cargo.toml --workspace --all-targets -- -D warnings || exit; \
	done

format:
	for workspace in $(WORKSPACES); do cargo fmt --manifest-path $$workspace/Cargo.toml --all; done

# BENCH picks parts and sizes, as in `make bench BENCH="peers --peers weir,ponder --blocks 200"`.
bench: release plugins services
	$(CARGO_TARGET_DIR)/release/bench $(BENCH)

# Each part adds its programs to `services` and its checks to `lint`.
include $(wildcard make/*.mk)
