// Package version names the build.
package version

// Version is the release. The Makefile may set another, through the linker.
var Version = "0.2.0"
