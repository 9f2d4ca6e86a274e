# nats-server for the tests of workers and of the `nats://` sink, and the check of the Kubernetes manifests.
KUBERNETES_VALIDATE_VERSION := 1.37.0
KUBERNETES_VALIDATE := $(WEIR_TOOLS)/kubernetes-validate-$(KUBERNETES_VALIDATE_VERSION)/bin/kubernetes-validate
# The oldest and the newest that the manifests are meant for.
KUBERNETES_VERSIONS := 1.29 1.37
UNPACKED_NATS := $(WEIR_TOOLS)/nats-server/usr/sbin/nats-server
NATS_SERVER ?= $(or $(shell command -v nats-server),$(UNPACKED_NATS))

.PHONY: cluster-services cluster-lint

services: cluster-services
lint: cluster-lint

cluster-services: $(NATS_SERVER)
	@mkdir -p $(WEIR_TOOLS)/bin
	@ln -sf $< $(WEIR_TOOLS)/bin/nats-server

# Debian 12 has 2.9, the oldest that weir works with. Installing the package would also start a server for the machine.
$(UNPACKED_NATS):
	rm -rf $(WEIR_TOOLS)/nats-server && mkdir -p $(WEIR_TOOLS)/nats-server
	cd $(WEIR_TOOLS)/nats-server && (apt-get download nats-server || ($(APT) update && apt-get download nats-server))
	cd $(WEIR_TOOLS)/nats-server && dpkg-deb -x nats-server_*.deb .

cluster-lint: $(KUBERNETES_VALIDATE)
	for version in $(KUBERNETES_VERSIONS); do $< --strict --quiet -k $$version packaging/kubernetes/*.yaml || exit; done

$(KUBERNETES_VALIDATE):
	python3 -m venv $(@D)/..
	$(@D)/pip install -q --disable-pip-version-check kubernetes-validate==$(KUBERNETES_VALIDATE_VERSION)
