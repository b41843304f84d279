package simnode

import (
	"encoding/binary"
	"os"
)

// callsFile holds one number, to which the library adds in shared memory.
const callsFile = "calls"

// CountCalls has each process that loads NVML from now on count its calls.
func (n *Node) CountCalls() error { return replaceFile(n.path("sim", callsFile), make([]byte, 8)) }

// Calls returns how many calls NVML has had since CountCalls. A wait for an event is one.
func (n *Node) Calls() (count uint64, err error) {
	file, err := os.Open(n.path("sim", callsFile))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	err = binary.Read(file, binary.NativeEndian, &count)
	return count, err
}
