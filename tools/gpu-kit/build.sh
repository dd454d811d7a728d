#!/bin/sh
# Writes the GPU kit to the archive that the argument names. VERSION and LDFLAGS are the Makefile's.
set -eu
limit=30000000
mkdir -p "$(dirname "$1")"
archive=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
cd "$(dirname "$0")/../.."
kit=$(mktemp -d)
trap 'rm -rf "$kit"' EXIT
trap 'exit 130' INT TERM
rm -f "$archive"

tools/gpu-kit/test-binaries.sh "$kit/bin"
CGO_ENABLED=1 go build -ldflags "-s -w $LDFLAGS" -o "$kit/bin/distattrd" ./cmd/distattrd
mkdir -p "$kit/python/distattr/_parallel" "$kit/stand-in"
cp python/distattr/*.py "$kit/python/distattr"
cp python/distattr/_parallel/*.py "$kit/python/distattr/_parallel"
cp python/tests/gpu_checks.py examples/train/train.py "$kit/python"
${CC:-cc} -std=gnu11 -O2 -shared -fPIC -pthread -o "$kit/stand-in/libcuda.so.1" gpu/gputest/testdata/standin.c -ldl
cp tools/gpu-kit/run.sh LICENSE "$kit"
echo "$VERSION $(go env GOOS)/$(go env GOARCH)" >"$kit/VERSION"

(cd "$kit" && tar --owner 0 --group 0 -czf "$archive" -- *)
size=$(wc -c <"$archive")
if [ "$size" -ge "$limit" ]; then
	rm "$archive"
	echo "the kit has $size bytes, and must stay under $limit" >&2
	exit 1
fi
echo "$1: $size bytes"
