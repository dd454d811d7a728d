version: v2
plugins:
  - local: [go, tool, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: proto
    opt: paths=source_relative
  - local: [go, tool, connectrpc.com/connect/v2/cmd/protoc-gen-connect-go]
    out: proto
    opt: paths=source_relative
