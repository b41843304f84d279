package driver

import "fmt"

// parseVersion reads the start of a driver's version, "535.86.10". What is missing is zero.
func parseVersion(version string) (branch, minor int) {
	_, _ = fmt.Sscanf(version, "%d.%d", &branch, &minor)
	return branch, minor
}
