.PHONY: demo bench bench-peers fuzz fuzz-server

demo: build bin/etcdctl
	PATH="$(CURDIR)/bin:$$PATH" examples/llama/demo.sh

bench: bench-memory bench-transfers bench-service

# Needs DISTATTR_CORPUS.
bench-peers: build peers
	$(PYTHON_ENV) $(PYTHON) bench/peers.py

FUZZTIME ?= 2m

fuzz: fuzz-server
	for package in ./distattr ./program ./format ./format/paddleattr; do \
	  for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
	    go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) $$package || exit 1; \
	  done; \
	done

# Minimising would run a slow request over and over.
fuzz-server:
	go test -run '^$$' -fuzz '^FuzzRequests$$' -fuzztime $(FUZZTIME) -fuzzminimizetime 0 ./server
