package ranks

import (
	"regexp"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

var (
	// stamp is what kubectl's --prefix and --timestamps put before each line, or the runtime in its file.
	stamp = regexp.MustCompile(`^(?:\[pod/\S+\] )?(?:\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) [FP] )?)?`)
	// tee is the role and the local rank, which torchrun's --tee adds.
	tee = regexp.MustCompile(`^\[([A-Za-z_]+)\d+\]:`)
	// signedTwice shows that the role is "rank", as in torchtitan, so that tee looks like globalRank.
	signedTwice = regexp.MustCompile(`\[rank\d+\]:\[rank\d+\]:`)
)

// withoutPrefixes returns a log as its processes wrote it, with no colours.
func withoutPrefixes(log string, isRoleRank bool) string {
	var bare strings.Builder
	for line := range strings.Lines(show.WithoutColours(log)) {
		line = line[len(stamp.FindString(line)):]
		if match := find(tee, "]:", line); match != nil && (match[1] != "rank" || isRoleRank) {
			line = line[len(match[0]):]
		}
		bare.WriteString(line)
	}
	return bare.String()
}
