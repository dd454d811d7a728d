#!/bin/sh
# Builds the tests of each package that can use a real GPU, as DIR/gpu-NAME.test.
# Such a package has a TestGPU* or BenchmarkGPU* function, and a -gpu flag.
set -eu
mkdir -p "$1"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/../.."
rm -f "$out"/gpu-*.test

packages=$(go list -f '{{.Dir}}' ./...)
echo "$packages" | while read -r package; do
	grep -qsE '^func (Test|Benchmark)GPU' "$package"/*_test.go || continue
	binary=$out/gpu-$(basename "$package").test
	if [ -e "$binary" ]; then
		echo "two packages with GPU tests are named $(basename "$package")" >&2
		exit 1
	fi
	CGO_ENABLED=1 go test -c -ldflags '-s -w' -o "$binary" "$package"
	if ! "$binary" -help 2>&1 | grep -qE '^ +-gpu$'; then
		echo "leaving out $package: its tests have no -gpu flag" >&2
		rm "$binary"
	fi
done
