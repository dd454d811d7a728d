##@ The service

.PHONY: soak test-etcd bench-service bench-viewer release-fixture

FAULTS ?= 1000
SEED ?= 1
# Debian's etcd-server package installs this one.
ETCD ?= /usr/bin/etcd

soak: ## Inject FAULTS faults, by default 1000, into a three-member cluster
	go test -count=1 -timeout 180m -v -run '^TestFaults$$' ./server -faults $(FAULTS) -seed $(SEED)

test-etcd: ## Run the store's tests against the etcd binary ETCD
	$(ETCD) --version
	DISTATTR_TEST_ETCD="$(ETCD)" go test -count=1 ./internal/store

# Each benchmark does its own rounds.
bench-service: ## Time the server [corpus]
	go test -run '^$$' -bench . -benchtime 1x -timeout 30m ./server

bench-viewer: ## Time the viewer in chromium [corpus]
	go test -run '^$$' -bench . -benchtime 5x ./internal/web

release-fixture: ## Have the first release's own binary write server/testdata/release-32def69 again
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && git archive 32def69 | tar -x -C "$$source" && \
	  go build -C "$$source" -o distattrd ./cmd/distattrd && \
	  go test -count=1 -timeout 5m -run '^TestFormat1OpensWhole$$' ./server -release-binary "$$source/distattrd"
