# test-gpu and bench-gpu need an NVIDIA GPU and fail without one. For a machine with
# no Go, gpu-kit packs the same tests into one archive. GPU_PYTHON should have a
# PyTorch built for CUDA; the checks that need it are skipped by name otherwise.

GPU_PYTHON ?= python3

##@ Device memory

.PHONY: gpu-tests test-gpu bench-gpu gpu-kit test-gpu-kit bench-memory

gpu-tests: ## Build the GPU tests, as bin/gpu-*.test
	tools/gpu-kit/test-binaries.sh bin

test-gpu: gpu-tests build ## Test the CUDA back end, and Python on it with GPU_PYTHON [GPU]
	for tests in bin/gpu-*.test; do $$tests -gpu -test.v -test.run '^TestGPU' || exit 1; done
	$(PYTHON_ENV) $(GPU_PYTHON) python/tests/gpu_checks.py

bench-gpu: gpu-tests ## Time the CUDA back end [GPU]
	for tests in bin/gpu-*.test; do $$tests -gpu -test.v -test.run '^$$' -test.bench '^BenchmarkGPU' || exit 1; done

gpu-kit: ## Pack the GPU tests for a machine with no Go, as dist/gpu-kit.tar.gz
	VERSION='$(VERSION)' LDFLAGS='$(LDFLAGS)' tools/gpu-kit/build.sh dist/gpu-kit.tar.gz

test-gpu-kit: gpu-kit peers ## Run that kit on the stand-in driver [peers]
	PYTHON="$(PYTHON)" tools/gpu-kit/test.sh dist/gpu-kit.tar.gz

bench-memory: ## Time the allocator, and the packer on recorded traces [corpus]
	go test -run '^$$' -bench . ./gpu ./internal/pack
