#!/bin/sh
# Runs the kit that the argument names against the stand-in driver, from an empty
# folder and with no Go. PYTHON is any Python from 3.10 on.
set -eu
archive=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
repo=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
cd "$scratch"

fail() {
	cat kit/gpu-report.txt >&2
	echo "FAIL: $*" >&2
	exit 1
}

expect() {
	grep -qE "$1" kit/gpu-report.txt || fail "the report lacks: $1"
}

# run PYTHON runs the kit with only the system's plain tools.
run() {
	(cd kit && env -i PATH="$scratch/path" PYTHON="$1" ./run.sh --stand-in >/dev/null)
}

mkdir kit path
tar -xzf "$archive" -C kit
for tool in basename cat cp date dirname env grep head mktemp rm sed tail tr uname; do
	ln -s "$(command -v "$tool")" path
done
"$PYTHON" -m venv --without-pip bare

run "$scratch/bare/bin/python" || fail "run.sh failed"
expect '^Result: PASS'
expect '^Driver: the STAND-IN, not a GPU'
expect '^PASS python: check_mapping'
expect '^SKIP python: check_nccl_with_one_rank: PyTorch is missing'
for source in $(cd "$repo" && git grep -lF 'flag.Bool("gpu"' -- '*_test.go'); do
	for name in $(sed -nE 's/^func ((Test|Benchmark)GPU[A-Za-z0-9_]*).*/\1/p' "$repo/$(dirname "$source")"/*_test.go); do
		expect "^(PASS|SKIP|BENCH) $(basename "$(dirname "$source")"): ${name}[ /-]"
	done
done
echo "ok: $(head -n 1 kit/gpu-report.txt)"

rm kit/bin/gpu-*.test
printf '#!/bin/sh\nexit 3\n' >kit/bin/gpu-crashes.test
chmod +x kit/bin/gpu-crashes.test
! run no-python || fail "run.sh passed though a test crashed"
expect '^Result: FAIL'
expect '^FAIL crashes tests: exit status 3'
expect '^SKIP python: check_nccl_with_one_rank'
echo "ok: a crash fails the run, and checks that cannot run are named"
