##@ The agent

.PHONY: bench-load bench-transfers bench-relayout

bench-load: build peers ## Time loading against safetensors; writes over 2 GB, and needs 8 GB of memory [peers]
	$(PYTHON_ENV) $(PYTHON) bench/load.py

bench-transfers: ## Time the making of transfer lists [corpus]
	go test -run '^$$' -bench TransfersFrom ./plan

bench-relayout: ## Time moving live weights into a new layout; needs 12 GB of memory
	go test -run '^$$' -bench Relayout -benchtime 7x -timeout 30m ./internal/agent
