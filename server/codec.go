package server

import (
	"bytes"
	"context"
	"io"
	"sync"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// A codec wraps one of Connect's. It measures a request before decoding it,
// since two bytes on the wire can become hundreds in memory.
type codec struct {
	connect.StableCodec
	measure func(data []byte, of protoreflect.MessageDescriptor, left *int, depth int) error
	decode  func([]byte, proto.Message) error
}

func codecs() []connect.Codec {
	binary, json := connectproto.NewBinaryCodec(), connectproto.NewJSONCodec()
	json.UnmarshalOptions.DiscardUnknown = false
	json.MarshalOptions.EmitDefaultValues = true
	return []connect.Codec{
		codec{binary, measureBinary, binary.UnmarshalOptions.Unmarshal},
		codec{json, measureJSON, func(data []byte, msg proto.Message) error {
			// Editors on Windows save a byte order mark.
			return json.UnmarshalOptions.Unmarshal(bytes.TrimPrefix(data, []byte("\xef\xbb\xbf")), msg)
		}},
	}
}

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c codec) UnmarshalRead(_ context.Context, src io.Reader, msg any) error {
	m, ok := msg.(proto.Message)
	if !ok {
		return connectproto.ErrNotProtoMessage
	}
	buf, ok := src.(*bytes.Buffer)
	if !ok {
		buf = buffers.Get().(*bytes.Buffer)
		defer func() {
			if buf.Reset(); buf.Cap() <= 1<<20 {
				buffers.Put(buf)
			}
		}()
		if _, err := buf.ReadFrom(src); err != nil {
			return err
		}
	}
	data := buf.Next(buf.Len())
	// Less than this can pass neither limit.
	if len(data) > maxNesting {
		left := maxObjects
		if err := c.measure(data, m.ProtoReflect().Descriptor(), &left, 0); err != nil {
			return err
		}
	}
	return c.decode(data, m)
}

func checkMeasure(left, depth int) error {
	if left < 0 {
		return overLimit("objects in one message", maxObjects)
	}
	if depth > maxNesting {
		return overLimit("levels of nesting", maxNesting)
	}
	return nil
}

// measureBinary leaves malformed data for the decoder to describe.
func measureBinary(data []byte, of protoreflect.MessageDescriptor, left *int, depth int) error {
	*left--
	if err := checkMeasure(*left, depth); err != nil {
		return err
	}
	for len(data) > 0 {
		number, kind, n := protowire.ConsumeTag(data)
		if n < 0 {
			return nil
		}
		size := protowire.ConsumeFieldValue(number, kind, data[n:])
		if size < 0 {
			return nil
		}
		if field := of.Fields().ByNumber(number); kind == protowire.BytesType && field != nil && field.Message() != nil {
			inner, _ := protowire.ConsumeBytes(data[n:])
			if err := measureBinary(inner, field.Message(), left, depth+1); err != nil {
				return err
			}
		}
		data = data[n+size:]
	}
	return nil
}

func measureJSON(data []byte, _ protoreflect.MessageDescriptor, left *int, depth int) error {
	quoted := false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case quoted:
		case c == '}':
			depth--
		case c == '{':
			*left--
			depth++
			if err := checkMeasure(*left, depth); err != nil {
				return err
			}
		}
	}
	return nil
}
