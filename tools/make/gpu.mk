# test-gpu and bench-gpu need an NVIDIA GPU and fail without one. For a machine with
# no Go, gpu-kit packs the same tests into one archive. GPU_PYTHON should have a
# PyTorch built for CUDA; the checks that need it are skipped by name otherwise.

GPU_PYTHON ?= python3

.PHONY: gpu-tests test-gpu bench-gpu gpu-kit test-gpu-kit bench-memory

gpu-tests:
	tools/gpu-kit/test-binaries.sh bin

test-gpu: gpu-tests build
	for tests in bin/gpu-*.test; do $$tests -gpu -test.v -test.run '^TestGPU' || exit 1; done
	$(PYTHON_ENV) $(GPU_PYTHON) python/tests/gpu_checks.py

bench-gpu: gpu-tests
	for tests in bin/gpu-*.test; do $$tests -gpu -test.v -test.run '^$$' -test.bench '^BenchmarkGPU' || exit 1; done

gpu-kit:
	VERSION='$(VERSION)' LDFLAGS='$(LDFLAGS)' tools/gpu-kit/build.sh dist/gpu-kit.tar.gz

# The targets below need no GPU.

test-gpu-kit: gpu-kit peers
	PYTHON="$(PYTHON)" tools/gpu-kit/test.sh dist/gpu-kit.tar.gz

# The packer's traces need DISTATTR_CORPUS.
bench-memory:
	go test -run '^$$' -bench . ./gpu ./internal/pack
