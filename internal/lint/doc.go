// Package lint holds tests of the repository's source, for the rules of style
// that golangci-lint cannot check.
package lint
