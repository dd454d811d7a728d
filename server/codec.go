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

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
)

// A codec wraps one of Connect's. It measures a request before decoding it,
// since two bytes on the wire can become hundreds in memory.
type codec struct {
	connect.StableCodec
	measure      func(data []byte, of protoreflect.MessageDescriptor, m *measure, depth int) error
	decode       func([]byte, proto.Message) error
	stepsPerByte int
}

// A measure counts the messages in a request, and the other values of its fields and lists.
type measure struct {
	objects, items int
	// longest is the size of the longest value that may be text.
	longest int
}

// These are about what each takes once it is decoded.
const objectBytes, itemBytes = 160, 32

func codecs() []connect.Codec {
	binary, json := connectproto.NewBinaryCodec(), connectproto.NewJSONCodec()
	json.UnmarshalOptions.DiscardUnknown = false
	json.MarshalOptions.EmitDefaultValues = true
	return []connect.Codec{
		codec{binary, measureBinary, binary.UnmarshalOptions.Unmarshal, 10},
		codec{json, measureJSON, func(data []byte, msg proto.Message) error {
			// Editors on Windows save a byte order mark.
			return json.UnmarshalOptions.Unmarshal(bytes.TrimPrefix(data, []byte("\xef\xbb\xbf")), msg)
		}, 40},
	}
}

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c codec) UnmarshalRead(ctx context.Context, src io.Reader, msg any) error {
	m, ok := msg.(proto.Message)
	if !ok {
		return connectproto.ErrNotProtoMessage
	}
	buf, ok := src.(*bytes.Buffer)
	if !ok {
		buf = buffers.Get().(*bytes.Buffer)
		defer func() {
			buf.Reset()
			if buf.Cap() <= 1<<20 {
				buffers.Put(buf)
			}
		}()
		if _, err := buf.ReadFrom(src); err != nil {
			return err
		}
	}
	data := buf.Next(buf.Len())
	var size measure
	// A message of at most maxNesting bytes cannot exceed the limit on nesting or that on objects.
	if len(data) > maxNesting {
		if err := c.measure(data, m.ProtoReflect().Descriptor(), &size, 0); err != nil {
			return err
		}
		if err := c.charge(ctx, len(data), size); err != nil {
			return err
		}
	}
	if err := c.decode(data, m); err != nil {
		return err
	}
	if size.longest <= metered.LongText || callOf(ctx).lasts {
		return nil
	}
	return budget.Run(ctx, func(work *budget.Meter) { metered.LongTexts(work, m.ProtoReflect()) })
}

// charge pays for decoding a message, which may have been sent compressed.
func (c codec) charge(ctx context.Context, bytes int, size measure) error {
	if callOf(ctx).lasts {
		return nil
	}
	return budget.Run(ctx, func(work *budget.Meter) {
		work.Hold(budget.Request, 2*bytes+objectBytes*size.objects+itemBytes*size.items)
		work.Spend(budget.Request, c.stepsPerByte*bytes+500*size.objects+100*size.items)
	})
}

// addObject counts a message at some depth.
func (m *measure) addObject(depth int) error {
	m.objects++
	if m.objects > maxObjects {
		return overLimit("objects in one message", maxObjects)
	}
	if depth > maxNesting {
		return overLimit("levels of nesting", maxNesting)
	}
	return nil
}

// measureBinary leaves malformed data for the decoder to describe.
func measureBinary(data []byte, of protoreflect.MessageDescriptor, m *measure, depth int) error {
	if err := m.addObject(depth); err != nil {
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
		field := of.Fields().ByNumber(number)
		if kind == protowire.BytesType && field != nil && field.Message() != nil {
			inner, _ := protowire.ConsumeBytes(data[n:])
			if err := measureBinary(inner, field.Message(), m, depth+1); err != nil {
				return err
			}
		} else if kind == protowire.BytesType && field != nil && field.IsPacked() {
			m.items += size
		} else {
			m.items++
			if field != nil && field.Kind() == protoreflect.StringKind {
				m.longest = max(m.longest, size)
			}
		}
		data = data[n+size:]
	}
	return nil
}

func measureJSON(data []byte, _ protoreflect.MessageDescriptor, m *measure, depth int) error {
	quoted, lastQuote := false, 0
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			if quoted {
				m.longest = max(m.longest, i-lastQuote)
			}
			quoted, lastQuote = !quoted, i
		case quoted && c == '\\':
			i++
		case quoted:
		case c == ',':
			m.items++
		case c == '}':
			depth--
		case c == '{':
			depth++
			if err := m.addObject(depth); err != nil {
				return err
			}
		}
	}
	return nil
}
