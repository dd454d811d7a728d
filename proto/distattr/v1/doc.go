// Package distattrv1 holds the messages of the API and of stored values. They
// are generated from the .proto files beside it, which document each field.
package distattrv1
