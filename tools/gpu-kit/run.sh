#!/bin/sh
# Runs distattrd's GPU tests and benchmarks, and writes one report. It needs no Go and no network.
set -eu

usage() {
	cat <<'TEXT'
usage: run.sh [--stand-in] [--report FILE]

  --stand-in     use the imitation driver in this kit, to try the kit with no GPU
  --report FILE  where the report goes (default: gpu-report.txt)

PYTHON names the interpreter (default: python3). Checks that need Python 3.10 or
a PyTorch built for CUDA are skipped by name without it. The exit status is 0 if
nothing failed.
TEXT
}

report=gpu-report.txt
use_stand_in=false
while [ $# -gt 0 ]; do
	case $1 in
	--stand-in) use_stand_in=true ;;
	--report)
		report=${2:?--report needs a file}
		shift
		;;
	-h | --help)
		usage
		exit 0
		;;
	*)
		echo "run.sh: unknown argument $1" >&2
		usage >&2
		exit 2
		;;
	esac
	shift
done

kit=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
# The report grows step by step, so that a run that hangs or is stopped still leaves one.
echo "Result: UNFINISHED" >"$report"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
: >"$work/results"

# The tests start servers and agents of their own, and must not take the settings of a real one.
for name in $(env | sed -n 's/^\(DISTATTR_[A-Z_]*\)=.*/\1/p'); do
	unset "$name"
done
export DISTATTRD="$kit/bin/distattrd" DISTATTR_SOCKET_DIR="$work/sockets"

# result OUTCOME TEXT adds a line to the report's table.
result() {
	echo "$1 $2" >>"$work/results"
}

# step TITLE COMMAND... runs a command, and leaves its output in $work/output and in the report.
step() {
	title=$1
	shift
	echo "running $title" >&2
	printf '\n== %s\n' "$title" >>"$report"
	status=0
	"$@" >"$work/output" 2>&1 || status=$?
	cat "$work/output" >>"$report"
	[ "$status" -eq 0 ] || result FAIL "$title: exit status $status"
}

# standin.h describes the control file. Its first two words ask for two GPUs of 16 GiB.
install_stand_in() {
	cp "$kit/stand-in/libcuda.so.1" "$work"
	{
		printf '\002\0\0\0\0\0\0\0\0\0\0\0\004\0\0\0'
		head -c 8192 /dev/zero
	} >"$work/libcuda.so.1.control"
	export LD_LIBRARY_PATH="$work${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
	unset CUDA_VISIBLE_DEVICES
}

# The control file has the first rule that was broken as text, at byte 112.
check_stand_in() {
	broken=$(tail -c +113 "$work/libcuda.so.1.control" | head -c 256 | tr -d '\0')
	if [ -n "$broken" ]; then
		result FAIL "a rule of the driver was broken: $broken"
	else
		result PASS "no rule of the driver was broken"
	fi
}

run_go() {
	package=$(basename "$1" .test)
	package=${package#gpu-}
	step "$package tests" "$1" -gpu -test.v -test.timeout 20m -test.run '^TestGPU'
	sed -nE "s/^ *--- (PASS|FAIL|SKIP): /\1 $package: /p" "$work/output" >>"$work/results"
	# shellcheck disable=SC2086 # $briefly is a list of flags
	step "$package benchmarks" "$1" -gpu -test.run '^$' -test.bench '^BenchmarkGPU' $briefly
	sed -nE "/ns\/op/s/^Benchmark/BENCH $package: Benchmark/p" "$work/output" | tr -s ' \t' ' ' >>"$work/results"
}

run_python() {
	if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
		step "python checks" env PYTHONPATH="$kit/python${PYTHONPATH:+:$PYTHONPATH}" "$python" -B "$kit/python/gpu_checks.py"
		sed -nE 's/^(PASS|FAIL|SKIP) /\1 python: /p' "$work/output" >>"$work/results"
	else
		sed -nE 's/^def (check_[a-z0-9_]*).*/SKIP python: \1: Python 3.10 and PyTorch are missing/p' \
			"$kit/python/gpu_checks.py" >>"$work/results"
	fi
}

count() {
	grep -c "^$1 " "$work/results" || true
}

if $use_stand_in; then
	install_stand_in
fi
step "distattrd doctor" "$DISTATTRD" doctor --require-gpu
cp "$work/output" "$work/devices"

# The devices' names decide, since a stand-in can also come from LD_LIBRARY_PATH.
briefly=
if [ "$(count FAIL)" -gt 0 ]; then
	driver="NO USABLE GPU, so nothing was tested."
elif grep -q 'Stand-in GPU' "$work/devices"; then
	driver="the STAND-IN, not a GPU. This run says nothing of real hardware, and its timings mean nothing."
	briefly="-test.short -test.benchtime 1x"
else
	driver="this machine's own."
	if command -v nvidia-smi >/dev/null; then
		nvidia-smi >>"$work/devices" 2>&1 || true
	fi
fi

if [ "$(count FAIL)" -eq 0 ]; then
	for binary in "$kit"/bin/gpu-*.test; do
		run_go "$binary"
	done
	run_python
	if $use_stand_in; then
		check_stand_in
	fi
fi

verdict=PASS
[ "$(count FAIL)" -eq 0 ] || verdict=FAIL
{
	echo "Result: $verdict ($(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped, $(count BENCH) benchmarks)"
	echo "Driver: $driver"
	echo "Kit: distattrd $(cat "$kit/VERSION")"
	echo "Machine: $(uname -srm), $(date -u '+%Y-%m-%d %H:%M UTC')"
	echo
	cat "$work/devices"
	echo
	cat "$work/results"
} >"$work/summary"
sed 1d "$report" >"$work/logs"
cat "$work/summary" "$work/logs" >"$report"
cat "$work/summary"
echo
echo "The report is $report."
[ "$verdict" = PASS ]
