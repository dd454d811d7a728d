// Package pass holds the planner's passes, each in a package of its own.
//
// A pass exports one function, Run. It takes typed inputs and returns a new
// value, and changes nothing that it was given. It knows nothing of the passes
// after it, of how plans are stored, or of package plan, whose passes.go calls
// them all in order. The tests here hold these rules.
package pass
