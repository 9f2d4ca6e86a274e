# A real dev chain, real contracts and a stock gRPC client, for the tests of the `evm-rpc` source.
ANVIL_VERSION := 1.7.1
GRPCURL_VERSION := 1.9.3
UNISWAP_VERSION := 1.0.1
UNISWAP_HOME := $(WEIR_TOOLS)/uniswap-v2-$(UNISWAP_VERSION)
ANVIL_HOME := $(WEIR_TOOLS)/anvil-$(ANVIL_VERSION)
GRPCURL_HOME := $(WEIR_TOOLS)/grpcurl-$(GRPCURL_VERSION)

.PHONY: rpc-services

services: rpc-services

rpc-services: $(ANVIL_HOME)/anvil $(GRPCURL_HOME)/bin/grpcurl $(UNISWAP_HOME)/uniswap-v2-contracts
	@mkdir -p $(WEIR_TOOLS)/bin
	@ln -sfn $^ $(WEIR_TOOLS)/bin/

# npm picks the package that holds this platform's binary.
$(ANVIL_HOME)/anvil:
	npm install --prefix $(ANVIL_HOME) --ignore-scripts --no-audit --no-fund @foundry-rs/anvil@$(ANVIL_VERSION)
	ln -f $(ANVIL_HOME)/node_modules/@foundry-rs/anvil-*/bin/anvil $@
	chmod +x $@

$(GRPCURL_HOME)/bin/grpcurl:
	micromamba create -q -y -p $(GRPCURL_HOME) -c conda-forge grpcurl=$(GRPCURL_VERSION)

$(UNISWAP_HOME)/uniswap-v2-contracts:
	npm install --prefix $(UNISWAP_HOME) --ignore-scripts --no-audit --no-fund @uniswap/v2-core@$(UNISWAP_VERSION)
	ln -sfn node_modules/@uniswap/v2-core/build $@
