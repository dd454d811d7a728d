#!/bin/sh
# Uses what dist/ holds, and the last commit, as someone with no checkout would.
# The argument is the version that dist/ was built as. Needs etcdctl, and PYTHON.
set -eu
version=$1
repo=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || { kill "$server"; wait "$server"; }; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
cd "$scratch"
unset PYTHONPATH DISTATTRD

fail() {
	echo "FAIL: $*" >&2
	exit 1
}

(cd "$repo/dist" && sha256sum --check --quiet SHA256SUMS)
mkdir release
tar -xzf "$repo"/dist/*.tar.gz -C release --strip-components 1
[ "$(release/distattrd --version)" = "distattrd version $version" ] || fail "the archive is not version $version"
PATH="$scratch/release:$PATH" release/examples/llama/demo.sh >demo.log || fail "the archive's demo"
grep -q 'q_proj.*\[tp, _\]' demo.log || fail "the demo showed no sharding"
release/distattrd plan release/examples/llama/llama-3-8b.onnx.gz --spec release/examples/llama/plan.yaml --html plan.html >/dev/null
grep -q '<title>llama-3-8b' plan.html || fail "no report from the archive"
echo "ok: the archive, $(release/distattrd --version)"

"$PYTHON" -m venv venv
venv/bin/pip install --quiet --no-index "$repo"/dist/*.whl
venv/bin/distattrd serve --json --log-level error --listen 127.0.0.1:0 --etcd-listen '' --data-dir etcd >ready &
server=$!
until grep -qs url ready; do
	kill -0 "$server"
	sleep 0.1
done
url=$(sed 's/.*"url": *"\([^"]*\)".*/\1/' ready)
venv/bin/python -I - "$url" <<'PYTHON'
import sys
import urllib.request
from pathlib import Path

import distattr

example = Path("release/examples/llama")
client = distattr.Client(sys.argv[1])
client.push("llama", model=example / "llama-3-8b.onnx.gz", plan=example / "plan.yaml", if_version=0)
assert client.head("llama").active == 1
assert client.rank("llama", 11).tensors
with urllib.request.urlopen(sys.argv[1]) as viewer:
    assert b"<title>distattrd" in viewer.read()
PYTHON
echo "ok: the wheel, in an empty environment"

wheel=$(venv/bin/python -I -c 'import distattr; print(distattr.__path__[0] + "/..")')
PYTHONPATH="$wheel" "$PYTHON" release/examples/jax/train.py >jax.log
grep -q '^step 9' jax.log || fail "the JAX example did not train"
echo "ok: the JAX example, with the wheel"

git clone --quiet "file://$repo" clone
commit=$(git -C clone describe --tags --exact-match 2>/dev/null || git -C clone rev-parse --short=12 HEAD)
# -buildvcs=auto is Go's default, which GOFLAGS may have changed.
(cd clone && GOBIN="$scratch/installed" go install -buildvcs=auto ./cmd/distattrd)

mkdir user
cat >user/main.go <<'GO'
package main

import (
	"context"
	"log"
	"os"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
)

func main() {
	c, err := client.New(os.Args[1], client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	var p *plan.Plan
	p, _, err = c.Plan(context.Background(), "llama", 1)
	if err != nil {
		log.Fatal(err)
	}
	os.Stdout.WriteString(p.Mesh().String())
}
GO
(
	cd user
	module=github.com/distattr/distattrd
	go mod init example.com/user 2>/dev/null
	go mod edit -require "$module@v0.0.0" -replace "$module=../clone"
	cp ../clone/go.sum .
	CGO_ENABLED=0 go build -mod=mod -o user .
	go version -m user >modules
)
grep -q connectrpc user/modules || fail "the program's modules are not listed"
! grep etcd user/modules || fail "client and plan link etcd"
[ "$(user/user "$url")" = dp=2,tp=8 ] || fail "the program did not read the plan"
echo "ok: another module, with no etcd and no cgo"

rm -rf clone
installed/distattrd --version | grep -q "$commit\$" || fail "$(installed/distattrd --version) is not $commit"
echo "ok: go install, $(installed/distattrd --version)"
