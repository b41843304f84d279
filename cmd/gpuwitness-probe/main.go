// Command gpuwitness-probe is the exec probe of a GPU container. It asks the
// node's agent whether a fault hit this run of the container.
package main

import (
	"os"

	"github.com/gpuwitness/gpuwitness/probe"
	"github.com/gpuwitness/gpuwitness/probe/guard"
)

func main() {
	guard.Exit(probe.Main(os.Args[1:], os.Stdout, os.Stderr))
}
