package memo

import "encoding/binary"

// AppendInts appends numbers to a key. Different lists of one length give different bytes.
func AppendInts(key []byte, values ...int64) []byte {
	for _, v := range values {
		key = binary.AppendVarint(key, v)
	}
	return key
}
