package budget

import (
	"fmt"
	"strconv"
	"strings"
)

// A Size is the most nodes that may be out of service: a number, or a share of the GPU nodes.
type Size struct {
	number    int
	isPercent bool
}

// Nodes returns a fixed Size.
func Nodes(number int) Size { return Size{number: number} }

// ParseSize reads "3" or "5%".
func ParseSize(text string) (Size, error) {
	digits, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	number, err := strconv.Atoi(strings.TrimSpace(digits))
	if err != nil || number < 0 || isPercent && number > 100 {
		return Size{}, fmt.Errorf("%q is not a number of nodes, such as 1, or a whole percentage of the GPU nodes, such as 5%%", text)
	}
	return Size{number, isPercent}, nil
}

// of rounds a share down, but leaves a small fleet one slot.
func (s Size) of(fleet int) int {
	if !s.isPercent || s.number == 0 {
		return s.number
	}
	return max(fleet*s.number/100, 1)
}
