.PHONY: soak test-etcd bench-service release-fixture

FAULTS ?= 1000
SEED ?= 1
# Debian's etcd-server package installs this one.
ETCD ?= /usr/bin/etcd

soak:
	go test -count=1 -timeout 180m -v -run '^TestFaults$$' ./server -faults $(FAULTS) -seed $(SEED)

# The store's tests, against another etcd server's binary.
test-etcd:
	$(ETCD) --version
	DISTATTR_TEST_ETCD="$(ETCD)" go test -count=1 ./internal/store

# Those on the 405B graph need DISTATTR_CORPUS. Each does its own rounds.
bench-service:
	go test -run '^$$' -bench . -benchtime 1x -timeout 30m ./server

# Has the first release's own binary write server/testdata/release-32def69 again.
release-fixture:
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && git archive 32def69 | tar -x -C "$$source" && \
	  go build -C "$$source" -o distattrd ./cmd/distattrd && \
	  go test -count=1 -timeout 5m -run '^TestFormat1OpensWhole$$' ./server -release-binary "$$source/distattrd"
