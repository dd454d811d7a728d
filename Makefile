# Building and testing need only Go, make and a C compiler. Each file in
# tools/make/ adds the targets of one area.

.DEFAULT_GOAL := build
.PHONY: build test lint lint-go lint-proto generate

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -X github.com/distattr/distattrd/internal/cli.version=$(VERSION)

build:
	go build -ldflags '$(LDFLAGS)' -o bin/distattrd ./cmd/distattrd

test: bin/etcdctl
	PATH="$(CURDIR)/bin:$$PATH" go test -race -timeout 40m ./...

lint: lint-go lint-proto

lint-go: bin/golangci-lint
	bin/golangci-lint run

lint-proto: bin/buf
	bin/buf lint
	bin/buf format --diff --exit-code
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && bin/buf generate -o "$$fresh" && \
	  diff -r -x '*.proto' -x doc.go -x '*_test.go' proto "$$fresh/proto" || \
	  { echo "generated code is out of date: run make generate"; exit 1; }

generate: bin/buf
	bin/buf format -w
	bin/buf generate

# A tool has a module file of its own, so that its dependencies stay out of ours.
bin/%: tools/%.mod
	go build -modfile=$< -o $@ tool

include $(wildcard tools/make/*.mk)
