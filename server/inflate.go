package server

import (
	"io"
	"runtime"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectgzip"
)

// An inflater is gzip with limits. Connect inflates a whole message before any
// code that knows the call sees it, so no budget can be charged until then.
type inflater struct {
	connect.Compressor
	// large has an entry for each message that has passed unpooledBytes and is not yet whole.
	large chan struct{}
}

func newInflater() inflater {
	return inflater{connectgzip.New(), make(chan struct{}, runtime.GOMAXPROCS(0))}
}

// Decompress is given a message that has all arrived, so a large one never keeps others waiting for long.
func (f inflater) Decompress(src io.Reader) (io.ReadCloser, error) {
	in := &countingReader{Reader: src}
	out, err := f.Compressor.Decompress(in)
	if err != nil {
		return nil, err
	}
	return &inflation{ReadCloser: out, in: in, large: f.large}, nil
}

type countingReader struct {
	io.Reader
	count int
}

func (r *countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count += n
	return n, err
}

type inflation struct {
	io.ReadCloser
	in    *countingReader
	large chan struct{}
	size  int
}

func (r *inflation) Read(p []byte) (int, error) {
	if r.size > maxMessageBytes+maxInflation*r.in.count {
		return 0, connect.Errorf(connect.CodeResourceExhausted,
			"the message inflates to over the limit of %d times its size; if it is real, send it uncompressed",
			maxInflation)
	}
	n, err := r.ReadCloser.Read(p)
	if r.size <= unpooledBytes && r.size+n > unpooledBytes {
		r.large <- struct{}{}
	}
	r.size += n
	return n, err
}

func (r *inflation) Close() error {
	if r.size > unpooledBytes {
		<-r.large
	}
	return r.ReadCloser.Close()
}
