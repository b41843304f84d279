package cluster

import (
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Settings are those of an agent's flags that say what it does about a fault.
type Settings struct {
	// Defaults apply to a pod that says nothing, in a namespace that says nothing.
	Defaults api.Policy
	// The words of --remedy.
	TaintsFailed, TaintsDegraded, Evicts bool
	UsesStatusTaints                     bool
	IsDryRun                             bool
	HasNoRuntime                         bool
}

// Settings reads the agent's arguments and variables. It cannot see into a ConfigMap.
func (a Agent) Settings() (s Settings) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	onFault, failOn := flags.String("on-fault", "", ""), flags.String("fail-on", "", "")
	remedy, socket := flags.String("remedy", "", ""), flags.String("cri-socket", "", "")
	flags.BoolVar(&s.IsDryRun, "remedy-dry-run", false, "")
	flags.BoolVar(&s.UsesStatusTaints, "remedy-status-taint", false, "")

	// An agent with a bad value does not start, which shows by itself. So errors are dropped.
	for _, container := range a.Pod.Spec.Containers {
		for _, variable := range container.Env {
			if name, isFlag := strings.CutPrefix(variable.Name, "GPUWITNESS_"); isFlag {
				_ = flags.Set(strings.ToLower(strings.ReplaceAll(name, "_", "-")), strings.TrimSpace(variable.Value))
			}
		}
		_ = flags.Parse(slices.Concat(container.Command, container.Args))
	}
	s.Defaults.OnFault, _ = api.ParseOnFault(*onFault)
	s.Defaults.FailOn, _ = model.ParseFailOn(*failOn)
	s.HasNoRuntime = strings.EqualFold(*socket, "off")
	remedies := strings.Fields(strings.ToLower(strings.ReplaceAll(*remedy, ",", " ")))
	s.TaintsFailed, s.TaintsDegraded = slices.Contains(remedies, "taint"), slices.Contains(remedies, "taint-degraded")
	s.Evicts = slices.Contains(remedies, "evict")
	return s
}

// Taints returns the keys of the taints that the agent sets, or would but for a dry run.
func (s Settings) Taints() (keys []string) {
	failed, degraded := api.TaintGPUFailed, api.TaintDegraded
	if s.UsesStatusTaints {
		failed, degraded = api.StatusTaintGPUFailed, api.StatusTaintDegraded
	}
	if s.TaintsFailed {
		keys = append(keys, failed)
	}
	if s.TaintsDegraded {
		keys = append(keys, degraded)
	}
	return keys
}
