# These targets need an NVIDIA GPU and fail without one. The bin/gpu-*.test files
# need only the driver and a C library, so they can be copied to a machine with
# no Go and run there with the same arguments. GPU_PYTHON must have pytest,
# safetensors and a PyTorch built for CUDA.

GPU_PYTHON ?= python3

.PHONY: gpu-tests test-gpu bench-gpu bench-memory

gpu-tests:
	CGO_ENABLED=1 go test -c -o bin/gpu-cuda.test ./gpu/cuda
	CGO_ENABLED=1 go test -c -o bin/gpu-weights.test ./internal/weights

test-gpu: gpu-tests build
	bin/gpu-cuda.test -gpu -test.v -test.run '^TestGPU'
	bin/gpu-weights.test -gpu -test.v -test.run '^TestGPU'
	$(PYTHON_ENV) $(GPU_PYTHON) -m pytest -q python/tests/test_cuda.py --gpu

bench-gpu: gpu-tests
	bin/gpu-cuda.test -gpu -test.v -test.run '^$$' -test.bench .
	bin/gpu-weights.test -gpu -test.v -test.run '^$$' -test.bench GPU

# This one needs no GPU. The packer's traces need DISTATTR_CORPUS.
bench-memory:
	go test -run '^$$' -bench . ./gpu ./internal/pack
