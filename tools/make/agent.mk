.PHONY: bench-load bench-transfers bench-relayout

# Writes a checkpoint of over 2 GB to a temporary folder, and needs about 8 GB of memory.
bench-load: build peers
	$(PYTHON_ENV) $(PYTHON) bench/load.py

# Needs DISTATTR_CORPUS.
bench-transfers:
	go test -run '^$$' -bench TransfersFrom ./plan

# Needs about 12 GB of memory.
bench-relayout:
	go test -run '^$$' -bench Relayout -benchtime 7x -timeout 30m ./internal/agent
