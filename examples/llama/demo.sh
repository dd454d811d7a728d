#!/bin/sh
# The whole job on Llama-3-8B's real graph. Needs distattrd and etcdctl on the PATH.
set -eu
cd "$(dirname "$0")"
folder=$(mktemp -d)

distattrd serve --json --log-level error --listen 127.0.0.1:0 --etcd-listen 127.0.0.1:0 --data-dir "$folder/etcd" >"$folder/ready" &
server=$!
agent=
stop() {
	for process in $agent $server; do
		kill "$process" 2>/dev/null || true
		wait "$process" || true
	done
	rm -rf "$folder"
}
trap stop EXIT
trap 'exit 130' INT TERM
until grep -qs etcdctl "$folder/ready"; do
	kill -0 "$server"
	sleep 0.1
done
DISTATTR_SERVER=$(sed 's/.*"url":"\([^"]*\)".*/\1/' "$folder/ready")
ETCDCTL_ENDPOINTS=$(sed 's/.*--endpoints[= ]\([^ "]*\).*/\1/' "$folder/ready")
DISTATTR_SOCKET_DIR=$folder/sockets
export DISTATTR_SERVER ETCDCTL_ENDPOINTS DISTATTR_SOCKET_DIR

show() {
	printf '\n$ %s\n' "$1"
	eval "$1"
}

echo "First, with no graph and no GPU: what is the fastest way to train Llama-3-8B on 64 H100s?"
cp config.json job.yaml plan.yaml llama-3-8b.onnx.gz "$folder"
cd "$folder"
show 'cat job.yaml'
show 'distattrd search config.json --spec job.yaml --devices 64 --output found.yaml'
show 'cat found.yaml'
show 'distattrd plan config.json --spec found.yaml'

echo
echo "A server is up at $DISTATTR_SERVER, on an etcd of its own."
show 'cat plan.yaml'
show 'distattrd push llama llama-3-8b.onnx.gz --spec plan.yaml'
show 'distattrd get llama --rank 11 | sed -n "/^rank/,\$p"'
show 'distattrd agent llama --ranks 11 --device auto --once'
show 'etcdctl get --prefix --keys-only /distattr/ | grep .'
show 'etcdctl get --prefix /distattr/v1/tables/llama/ | grep layers.0.self_attn.q_proj'

echo
echo "Now the layout changes under a running agent. It has no checkpoint, so its memory stays untouched and costs nothing."
show 'distattrd agent llama --ranks 0-15 --device host >agent.log &'
agent=$!
show 'distattrd status llama --wait --timeout 2m | cut -c -120 | tee before'
show 'sed s/dp=2,tp=8/dp=4,tp=4/ plan.yaml >wider.yaml'
show 'distattrd push llama --spec wider.yaml'
show 'distattrd diff llama | tail -n 3'
show 'distattrd status llama --wait --timeout 2m | cut -c -120 | tee after'

# memory VERSION FILE prints what a status says that the agent holds, if it is ready at that version.
memory() {
	awk -v version="$1" '$1 == "0-15" && $3 == "ready" && $4 == version { print $6, $7 }' "$2"
}
old=$(memory 1 before)
new=$(memory 2 after)
if [ -z "$old" ] || [ -z "$new" ] || [ "$old" = "$new" ] || ! kill -0 "$agent"; then
	echo "The agent did not change to the new layout." >&2
	exit 1
fi
echo
echo "The same agent went from $old at tp=8 to $new at tp=4."
