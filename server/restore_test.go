package server_test

import (
	"archive/tar"
	"bytes"
	"io"
	"testing"

	"connectrpc.com/connect/v2"
	"github.com/klauspost/compress/zstd"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// backupWithIndex returns a backup whose index is a megabyte of text, so many times over.
func backupWithIndex(item string, megabytes int) []byte {
	var out bytes.Buffer
	zw := must(zstd.NewWriter(&out))
	tw, piece := tar.NewWriter(zw), bytes.Repeat([]byte(item), 1<<20/len(item))
	const start, end = `{"format":1,"programs":[`, `{}]}`
	must(0, tw.WriteHeader(&tar.Header{Name: "backup.json", Size: int64(len(start) + megabytes*len(piece) + len(end))}))
	must(io.WriteString(tw, start))
	for range megabytes {
		must(tw.Write(piece))
	}
	must(io.WriteString(tw, end))
	must(0, tw.Close())
	must(0, zw.Close())
	return out.Bytes()
}

func TestRestorePaysForWhatItInflates(t *testing.T) {
	t.Parallel()
	rpc := dial(t, start(t, server.Config{Budget: 0.1}).URL()).Service()
	for _, backup := range [][]byte{backupWithIndex(" ", 20), backupWithIndex("{},", 1)} {
		stream := must(rpc.Restore(t.Context()))
		must(0, stream.Send(&pb.RestoreRequest{Data: backup}))
		wantCode(t, errOf(stream.CloseAndReceive()), connect.CodeResourceExhausted, "over the budget")
	}
}
