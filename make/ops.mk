# The release archive, the checks of an installed weir, and the browser and linters for the dashboard.
PLAYWRIGHT_VERSION := 1.66.1
PLAYWRIGHT := $(WEIR_TOOLS)/playwright-$(PLAYWRIGHT_VERSION)/node_modules/playwright-core
DASHBOARD := host/node/src/server/dashboard
WEB_FILES := $(DASHBOARD) tests/tests/ops
BIOME = $(SCRIPT_TOOLS)/node_modules/.bin/biome check --indent-style=space --line-width=120

.PHONY: dist check-install ops-services ops-lint ops-format

services: ops-services
lint: ops-lint
format: ops-format

dist: release plugins
	packaging/dist.sh $(CARGO_TARGET_DIR)/release/weir target/dist

# It compiles weir a second time, from the last commit, and so is no part of `make test`.
check-install: dist
	packaging/check-install.sh target/dist

ops-services: $(PLAYWRIGHT)
	@command -v chromium > /dev/null || [ -n "$$CHROMIUM" ] || ($(APT) update && $(APT) install -y chromium)
	@mkdir -p $(WEIR_TOOLS)/bin
	@ln -sfn $< $(WEIR_TOOLS)/bin/

$(PLAYWRIGHT):
	npm install --prefix $(WEIR_TOOLS)/playwright-$(PLAYWRIGHT_VERSION) --ignore-scripts --no-audit --no-fund \
		playwright-core@$(PLAYWRIGHT_VERSION)

ops-lint: lint-scripts $(WEIR_TOOLS)/shellcheck/bin/shellcheck
	$(BIOME) --error-on-warnings $(WEB_FILES)
	$(SCRIPT_TOOLS)/node_modules/.bin/tsc --strict --noEmit --checkJs --target esnext --module esnext $(DASHBOARD)/main.js
	$(WEIR_TOOLS)/shellcheck/bin/shellcheck packaging/*.sh

$(WEIR_TOOLS)/shellcheck/bin/shellcheck:
	micromamba create -q -y -p $(WEIR_TOOLS)/shellcheck -c conda-forge shellcheck=0.11.0

ops-format: format-scripts
	$(BIOME) --write $(WEB_FILES)
