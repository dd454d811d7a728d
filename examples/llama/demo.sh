#!/bin/sh
# The whole job on Llama-3-8B's real graph. Needs distattrd and etcdctl on the PATH.
set -eu
cd "$(dirname "$0")"
folder=$(mktemp -d)

distattrd serve --json --log-level error --listen 127.0.0.1:0 --etcd-listen 127.0.0.1:0 --data-dir "$folder/etcd" >"$folder/ready" &
server=$!
trap 'kill "$server" 2>/dev/null; wait "$server"; rm -rf "$folder"' EXIT
trap 'exit 130' INT TERM
until grep -qs etcdctl "$folder/ready"; do
	kill -0 "$server"
	sleep 0.1
done
DISTATTR_SERVER=$(sed 's/.*"url":"\([^"]*\)".*/\1/' "$folder/ready")
ETCDCTL_ENDPOINTS=$(sed 's/.*--endpoints[= ]\([^ "]*\).*/\1/' "$folder/ready")
export DISTATTR_SERVER ETCDCTL_ENDPOINTS

show() {
	printf '\n$ %s\n' "$1"
	eval "$1"
}

echo "A server is up at $DISTATTR_SERVER, on an etcd of its own."
show 'cat plan.yaml'
show 'distattrd push llama llama-3-8b.onnx.gz --spec plan.yaml'
show 'distattrd get llama --rank 11 | sed -n "/^rank/,\$p"'
show 'distattrd agent llama --ranks 11 --device auto --once'
show 'etcdctl get --prefix --keys-only /distattr/ | grep .'
show 'etcdctl get --prefix /distattr/v1/tables/llama/ | grep layers.0.self_attn.q_proj'
