# A Firehose client and a producer that others wrote.
FIREHOSE_PEERS := tests/firehose-peers
FIREHOSE_STUBS := $(WEIR_TOOLS)/substreams-firehose-1.0.1
FIREHOSE_TRACER := $(WEIR_TOOLS)/traced-chain

.PHONY: firehose-services firehose-lint

services: firehose-services
lint: firehose-lint

firehose-services: $(FIREHOSE_STUBS)/firehose-python
	CARGO_BUILD_BUILD_DIR=$(FIREHOSE_TRACER) cargo build --locked --target-dir $(FIREHOSE_TRACER) \
		--manifest-path $(FIREHOSE_PEERS)/tracer/Cargo.toml
	@mkdir -p $(WEIR_TOOLS)/bin
	@ln -sf $< $(FIREHOSE_TRACER)/debug/traced-chain $(WEIR_TOOLS)/bin/

# Only the package's stubs are used, so its own pinned dependencies are left out.
$(FIREHOSE_STUBS)/firehose-python:
	python3 -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check --no-deps substreams-firehose==1.0.1
	$(@D)/bin/pip install -q --disable-pip-version-check --no-warn-conflicts grpcio==1.86.1 protobuf==7.37.1 ruff==0.17.8
	printf '#!/bin/sh\nexec "%s/bin/python" "$$@"\n' $(@D) > $@
	chmod +x $@

firehose-lint: $(FIREHOSE_STUBS)/firehose-python
	cargo fmt --manifest-path $(FIREHOSE_PEERS)/tracer/Cargo.toml --check
	$(FIREHOSE_STUBS)/bin/ruff check --no-cache --line-length 120 $(FIREHOSE_PEERS)
	$(FIREHOSE_STUBS)/bin/ruff format --no-cache --line-length 120 --check $(FIREHOSE_PEERS)
