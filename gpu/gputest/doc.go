// Package gputest helps test code that uses package gpu on a machine with no GPU.
//
// [NewStandIn] builds a strict imitation of the NVIDIA driver for package cuda to
// load. [TestDevice] checks that a back end keeps the contract of [gpu.Device].
// [EachBackend] runs a test on host memory and on the stand-in.
package gputest
