package cuda

// Call makes an unchecked driver call.
//
//go:uintptrescapes
func (d *Driver) Call(context uintptr, symbol string, args ...uintptr) error {
	return d.call(context, symbol, args...)
}
