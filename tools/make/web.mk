##@ The viewer

# Asked for apart from PEERS, since they need Node and no Python.
WEB_TOOLS := $(CURDIR)/bin/web-tools

.PHONY: lint-web

$(WEB_TOOLS):
	micromamba create -y -q -p $@ --override-channels -c conda-forge biome=2.4.10 typescript=5.9.3

# tsc checks the scripts that start with @ts-check, as every new one should.
lint-web: $(WEB_TOOLS) ## Run Biome and tsc on the viewer's scripts [micromamba]
	cd internal/web && $(WEB_TOOLS)/bin/biome lint --error-on-warnings
	$(WEB_TOOLS)/bin/node $(WEB_TOOLS)/lib/node_modules/typescript/bin/tsc --project internal/web
