// Command gpuwitness-probe is the exec probe of a GPU container. It asks the
// node's agent whether a fault hit this run of the container.
package main

import (
	"os"

	"github.com/gpuwitness/gpuwitness/probe"
)

func main() {
	os.Exit(probe.Main(os.Args[1:], os.Stdout, os.Stderr))
}
