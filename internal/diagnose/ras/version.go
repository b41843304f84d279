package ras

import (
	"fmt"
	"regexp"

	"k8s.io/apimachinery/pkg/util/version"
)

var (
	// Before this, a query could corrupt memory when ranks were missing (NVIDIA/nccl issue 1762),
	// and before 2.27.3 crash a job that was starting (1669 and 1718).
	firstSafe = version.MustParseGeneric("2.29.2")
	// A query has crashed this release while communicators came and went (2346).
	crashesInChurn = version.MustParseGeneric("2.29.7")

	// banner is what NCCL prints once under NCCL_DEBUG=VERSION, WARN or INFO (showVersion in src/init.cc).
	banner = regexp.MustCompile(`NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})\+cuda`)
)

// VersionsIn returns the releases of NCCL that announced themselves in a log.
func VersionsIn(log string) (versions []string) {
	for _, match := range banner.FindAllStringSubmatch(log, -1) {
		versions = append(versions, match[1])
	}
	return versions
}

// CheckVersion returns an error unless a release of NCCL is one that no query is known to have crashed.
func CheckVersion(release string) error {
	parsed, err := version.ParseGeneric(release)
	switch {
	case err != nil || len(parsed.Components()) != 3:
		return fmt.Errorf("%q is not a version of NCCL, such as 2.30.7", release)
	case parsed.LessThan(firstSafe):
		return fmt.Errorf("a query can crash NCCL before %s, and the job has %s", firstSafe, parsed)
	case parsed.EqualTo(crashesInChurn):
		return fmt.Errorf("a query has crashed NCCL %s, which the job has", parsed)
	}
	return nil
}
