// Command gpuwitness-driver calls NVIDIA's libraries for the agent, which starts
// it, and kills it when they hang.
package main

import (
	"os"

	"github.com/gpuwitness/gpuwitness/nvml/driver"
)

func main() { os.Exit(driver.Main(os.Args[1:])) }
