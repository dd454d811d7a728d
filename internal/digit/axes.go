package digit

import "github.com/distattr/distattrd/distattr"

// AxesOf returns a bit for each mesh axis that s cuts by or is partial over.
func AxesOf(s distattr.Sharding) (axes uint32) {
	for _, dim := range s.Dims {
		for _, p := range dim.Parts() {
			axes |= 1 << p.Axis
		}
	}
	for _, p := range s.Partial {
		axes |= 1 << p.Axis
	}
	return axes
}
