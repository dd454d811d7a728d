// Package convert turns lists of values into lists of messages, and back.
package convert

// Each applies f to each element of a list. It returns nil for an empty one, as a decoded message has it.
func Each[From, To any](list []From, f func(From) To) []To {
	if len(list) == 0 {
		return nil
	}
	out := make([]To, len(list))
	for i, element := range list {
		out[i] = f(element)
	}
	return out
}
