# These targets need an NVIDIA GPU and fail without one. bin/gpu-cuda.test needs
# only the driver and a C library, so it can be copied to a machine with no Go
# and run there with the same arguments.

.PHONY: gpu-tests test-gpu bench-gpu bench-memory

gpu-tests:
	CGO_ENABLED=1 go test -c -o bin/gpu-cuda.test ./gpu/cuda

test-gpu: gpu-tests
	bin/gpu-cuda.test -gpu -test.v -test.run '^TestGPU'

bench-gpu: gpu-tests
	bin/gpu-cuda.test -gpu -test.v -test.run '^$$' -test.bench .

# This one needs no GPU. The packer's traces need DISTATTR_CORPUS.
bench-memory:
	go test -run '^$$' -bench . ./gpu ./internal/pack
