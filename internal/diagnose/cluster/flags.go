package cluster

import (
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// WithClusterFlags points the kubectl commands among lines at the cluster that was read. Pasted
// without the --context that this run was given, they would act on another.
func (c *Client) WithClusterFlags(lines []string) []string {
	var flags []string
	for _, flag := range []struct {
		name  string
		value *string
	}{
		{"--kubeconfig", c.flags.KubeConfig},
		{"--context", c.flags.Context},
		{"--cluster", c.flags.ClusterName},
		{"--user", c.flags.AuthInfoName},
		{"--server", c.flags.APIServer},
	} {
		if flag.value != nil && *flag.value != "" {
			flags = append(flags, flag.name, *flag.value)
		}
	}
	result := make([]string, len(lines))
	for i, line := range lines {
		result[i] = line
		if len(flags) == 0 || !strings.HasPrefix(line, "kubectl ") {
			continue
		}
		// kubectl takes no flag before a plugin's name.
		program := "kubectl "
		if strings.HasPrefix(line, "kubectl gpuwitness ") {
			program = "kubectl gpuwitness "
		}
		result[i] = program + show.Shell(flags...) + " " + strings.TrimPrefix(line, program)
	}
	return result
}
