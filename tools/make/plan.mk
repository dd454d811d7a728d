##@ Planning

.PHONY: demo bench bench-search bench-peers bench-stablehlo bench-shardy bench-predict calibrate test-search fuzz fuzz-server

demo: build bin/etcdctl ## Show the whole job on Llama-3-8B, from the search on
	PATH="$(CURDIR)/bin:$$PATH" examples/llama/demo.sh

bench: bench-memory bench-transfers bench-service ## Run bench-memory, bench-transfers and bench-service [corpus]

bench-search: ## Time the search and its solver [corpus]
	go test -run '^$$' -bench 'Search$$' -benchtime 3x ./plan
	go test -run '^$$' -bench Corpus -benchtime 1x ./internal/solver

test-search: ## Set the search against every model under every plan file that suits it [corpus]
	DISTATTR_SEARCH=all go test -v -timeout 1h -run 'NeverSlower|KeepsUp' ./plan

bench-peers: build peers ## Set planning and resharding against other systems [corpus, peers]
	$(PYTHON_ENV) $(PYTHON) bench/peers.py

bench-stablehlo: build peers ## Run the StableHLO row of bench-peers, and set modules' memory against XLA's [peers]
	$(PYTHON_ENV) $(PYTHON) bench/peers.py stablehlo
	$(PYTHON_ENV) $(PYTHON) bench/jax_memory.py

# MODULES defaults to the corpus's, without their other forms.
MODULES ?= $(filter-out %.generic.mlir.gz %.propagated.mlir.gz %.elided.mlir.gz,$(wildcard $(DISTATTR_CORPUS)/data/stablehlo/*.mlir.gz))
bench-shardy: build peers ## Count the bytes that XLA moves under our plans and under Shardy's [corpus, peers]
	@$(PYTHON_ENV) $(PYTHON) bench/shardy.py $(MODULES)

RUNS = $(DISTATTR_CORPUS)/data/runs/runs.jsonl.gz
JOBS := $(CURDIR)/dist/runs

bench-predict: build ## Score the time model on published runs [corpus]
	mkdir -p $(JOBS)
	gzip -dc $(RUNS) > $(JOBS)/runs.jsonl
	DISTATTRD=bin/distattrd python3 bench/predict.py $(JOBS)/runs.jsonl --keep $(JOBS) > $(JOBS)/predicted.jsonl
	python3 bench/score.py $(JOBS)/runs.jsonl $(JOBS)/predicted.jsonl

calibrate: bench-predict ## Fit the time model's constants again, and score each run by a fit without it [corpus]
	go test ./plan -run Calibration -v -timeout 1h -calibrate $(JOBS)
	python3 bench/score.py $(JOBS)/runs.jsonl $(JOBS)/held-out.jsonl

FUZZTIME ?= 2m

fuzz: fuzz-server ## Run each fuzz target for FUZZTIME, by default 2m
	for package in ./distattr ./program ./format ./format/paddleattr; do \
	  for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
	    go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) $$package || exit 1; \
	  done; \
	done

# Minimising would run a slow request over and over.
fuzz-server: ## Run only the server's fuzz target
	go test -run '^$$' -fuzz '^FuzzRequests$$' -fuzztime $(FUZZTIME) -fuzzminimizetime 0 ./server
