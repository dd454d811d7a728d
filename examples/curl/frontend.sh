#!/bin/sh
# A compiler frontend in curl: store a program, read it, edit it, wait for the
# edit, and ask what a rank holds. It needs a running `distattrd serve`, and
# prints one JSON answer per line. Running it again changes nothing, since each
# write has a request id.
set -eu
server=${DISTATTR_SERVER:-http://127.0.0.1:7420}

call() {
  curl -sS --fail-with-body -H 'Content-Type: application/json' -d "$2" "$server/distattr.v1.ProgramService/$1"
  echo
}

call PutProgram "@$(dirname "$0")/mul.json"
call GetProgram '{"name": "mul", "version": 1}'
call UpdateAttrs '{"name": "mul", "ifVersion": 1, "requestId": "mul-second",
  "edits": [{"tensor": "Y", "tensorAttr": {"sharding": "[_, y]"}}]}'
call WaitVersion '{"name": "mul", "afterVersion": 1}'
call GetAttrs '{"name": "mul", "tensors": ["Y"], "ops": ["product"]}'
call GetRank '{"name": "mul", "rank": 5}'
