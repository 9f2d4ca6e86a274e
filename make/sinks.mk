# The servers and readers that the sinks are tested against.

SINK_TOOLS := $(WEIR_TOOLS)/mongodb-8.3.7/bin/mongod $(WEIR_TOOLS)/seaweedfs-4.18/bin/weed
PARQUET_READERS := $(WEIR_TOOLS)/duckdb-2.0.1-pyarrow-27.0.0
# Under root the server runs as another user, who cannot enter the home folder.
OWN_POSTGRES := $(if $(IS_ROOT),/var/cache/weir,$(WEIR_TOOLS))/postgresql-18.6/bin/initdb
POSTGRES_BIN ?= $(or $(lastword $(wildcard /usr/lib/postgresql/*/bin/initdb)),$(OWN_POSTGRES))

.PHONY: sink-services

services: sink-services

sink-services: $(SINK_TOOLS) $(POSTGRES_BIN) $(PARQUET_READERS)/installed
	mkdir -p $(WEIR_TOOLS)/bin
	ln -sf $(SINK_TOOLS) $(POSTGRES_BIN) $(PARQUET_READERS)/parquet-python $(WEIR_TOOLS)/bin/

# Each lies in a folder named PACKAGE-VERSION.
$(SINK_TOOLS) $(OWN_POSTGRES):
	micromamba create -qy -p $(abspath $(@D)/..) -c conda-forge $(subst -,=,$(notdir $(abspath $(@D)/..)))

# Python finds its environment by the path that it was started from, so a link to it would not do.
$(PARQUET_READERS)/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check duckdb==2.0.1 pyarrow==27.0.0
	printf '#!/bin/sh\nexec "%s/bin/python" "$$@"\n' $(@D) > $(@D)/parquet-python
	chmod +x $(@D)/parquet-python
	touch $@
