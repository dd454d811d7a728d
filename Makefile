# Building and testing need only Go, make and a C compiler. Each file in
# tools/make/ adds the targets of one area. `make help` prints the headings
# after ##@, and each target that has a description after ##.

.DEFAULT_GOAL := build
.PHONY: help build test lint lint-go lint-proto lint-make generate

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -X github.com/distattr/distattrd/internal/cli.version=$(VERSION)

##@ Building and checking

help: ## List these targets
	@awk -F ':.*## ' '/^##@ / { print substr($$0, 5) } /^[a-z0-9-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@echo
	@echo 'A target needs: [peers] micromamba, or an environment in PEERS; [corpus] DISTATTR_CORPUS; [GPU] an NVIDIA GPU.'

build: ## Build bin/distattrd (the default)
	go build -ldflags '$(LDFLAGS)' -o bin/distattrd ./cmd/distattrd

test: bin/etcdctl ## Run the Go tests with the race detector, a real etcd and the stand-in CUDA driver
	PATH="$(CURDIR)/bin:$$PATH" go test -race -timeout 40m ./...

lint: lint-go lint-proto lint-make ## Run lint-go, lint-proto and lint-make

lint-go: bin/golangci-lint ## Run golangci-lint
	bin/golangci-lint run

lint-proto: bin/buf ## Check the schema with buf, and that the generated code is current
	bin/buf lint
	bin/buf format --diff --exit-code
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && bin/buf generate -o "$$fresh" && \
	  diff -r -x '*.proto' -x doc.go -x '*_test.go' proto "$$fresh/proto" || \
	  { echo "generated code is out of date: run make generate"; exit 1; }

# make's own database lists the phony targets.
lint-make: ## Check that each phony target has a line here
	@listed=$$($(MAKE) help) && targets=$$($(MAKE) --print-data-base help | sed -n 's/^\.PHONY: //p') && test -n "$$targets" && \
	  for target in $$targets; do \
	    echo "$$listed" | grep -q "^  $$target " || { echo "make help lacks $$target: end its rule's line with ## and what it does"; exit 1; }; \
	  done

generate: bin/buf ## Format the schema and generate its Go code
	bin/buf format -w
	bin/buf generate

# A tool has a module file of its own, so that its dependencies stay out of ours.
bin/%: tools/%.mod
	go build -modfile=$< -o $@ tool

include $(wildcard tools/make/*.mk)
