# The linters of the TypeScript and Python libraries.

SCRIPT_NPM := @biomejs/biome@2.6.12 @types/node@20.9.5 typescript@7.1.2
SCRIPT_PYPI := mypy==2.4.1 ruff==0.17.5
SCRIPT_TOOLCHAINS := plugin-sdk/typescript/package.json plugin-sdk/python/requirements.txt
SCRIPT_TOOLS := $(WEIR_TOOLS)/script-linters-$(firstword $(shell (echo $(SCRIPT_NPM) $(SCRIPT_PYPI); cat $(SCRIPT_TOOLCHAINS)) | cksum))

.PHONY: lint-scripts format-scripts

lint: lint-scripts
format: format-scripts

$(SCRIPT_TOOLS)/installed:
	mkdir -p $(@D)
	cp $(SCRIPT_TOOLCHAINS) $(@D)
	cd $(@D) && npm install --ignore-scripts --no-audit --no-fund $(SCRIPT_NPM)
	python3 -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet -r $(@D)/requirements.txt $(SCRIPT_PYPI)
	touch $@

# build.js is checked beside the packages that it imports.
lint-scripts: $(SCRIPT_TOOLS)/installed
	RUSTDOCFLAGS=-Dwarnings cargo doc --manifest-path plugin-sdk/Cargo.toml --workspace --no-deps
	cd plugin-sdk && $(SCRIPT_TOOLS)/node_modules/.bin/biome check --error-on-warnings
	$(SCRIPT_TOOLS)/node_modules/.bin/tsc --project plugin-sdk
	cp plugin-sdk/typescript/build.js $(SCRIPT_TOOLS)
	cd $(SCRIPT_TOOLS) && node_modules/.bin/tsc --strict --noEmit --checkJs --skipLibCheck --module nodenext --types node build.js
	$(SCRIPT_TOOLS)/venv/bin/ruff check --no-cache plugin-sdk
	$(SCRIPT_TOOLS)/venv/bin/ruff format --no-cache --check plugin-sdk
	rm -rf $(SCRIPT_TOOLS)/bindings
	$(SCRIPT_TOOLS)/venv/bin/componentize-py -d wit -w plugin bindings $(SCRIPT_TOOLS)/bindings
	MYPYPATH=$(SCRIPT_TOOLS)/bindings $(SCRIPT_TOOLS)/venv/bin/mypy --strict --follow-imports silent \
		--cache-dir $(SCRIPT_TOOLS)/mypy plugin-sdk/python plugin-sdk/examples

format-scripts: $(SCRIPT_TOOLS)/installed
	cd plugin-sdk && $(SCRIPT_TOOLS)/node_modules/.bin/biome check --write
	$(SCRIPT_TOOLS)/venv/bin/ruff format --no-cache plugin-sdk
