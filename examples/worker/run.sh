#!/bin/sh
# Runs two tensor-parallel workers on the weights that an agent holds. It needs a
# server (distattrd serve), and a Python with torch, transformers and distattr.
set -eu
cd "$(dirname "$0")"
distattrd=${DISTATTRD:-../../bin/distattrd}
weights=../../testdata/tiny-llama.safetensors

"$distattrd" push tiny ../../testdata/tiny-llama.onnx.gz --spec plan.yaml
"$distattrd" agent tiny --ranks 0-1 --device "${DEVICE:-host}" --weights $weights &
agent=$!
trap 'kill $agent; wait $agent' EXIT
"${PYTHON:-python3}" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 worker.py tiny --check $weights
