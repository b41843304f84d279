package agent

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
	"github.com/gpuwitness/gpuwitness/nvml"
)

const maxIncidents = 1000

// Off turns a source off, in place of its path or address.
const Off = "off"

// Config holds the agent's settings. Each field is the flag of the same name.
// Start from DefaultConfig: fields will be added.
type Config struct {
	NodeName string
	Listen   string
	Standby  bool

	Kube       string // "auto", "on" or "off"
	Kubeconfig string

	PodResourcesDir  string
	DevicePluginsDir string

	Kmsg        string
	NVMLLibrary string
	DriverRoot  string
	DCGM        string // HOST:PORT, or "off"
	DCGMLibrary string

	ProcRoot string
	SysRoot  string
	StateDir string

	Policy string
	FailOn string

	OnFault   string
	CRISocket string // searched for if empty

	RepairCondition string // TYPE=STATUS, as it reads while a GPU is failed

	Remedy            string // some of "taint", "evict" and "taint-degraded", with commas between
	RemedyDryRun      bool
	RemedyBudget      string // a number of nodes, or a percentage
	RemedyStatusTaint bool

	MetricsPodLabels bool
	MetricsTokenFile string

	// Log receives the agent's log. By default that is slog's.
	Log *slog.Logger
}

// DefaultConfig returns the settings for an ordinary node.
func DefaultConfig() Config {
	host, _ := os.Hostname() // Run refuses an empty name
	return Config{
		NodeName:         strings.ToLower(host), // as the kubelet spells it
		Listen:           ":" + api.DefaultPort,
		Kube:             "auto",
		PodResourcesDir:  "/var/lib/kubelet/pod-resources",
		DevicePluginsDir: "/var/lib/kubelet/device-plugins",
		Kmsg:             "/dev/kmsg",
		DCGM:             Off,
		ProcRoot:         "/proc",
		SysRoot:          "/sys",
		StateDir:         "/var/lib/gpuwitness",
		FailOn:           "fatal",
		OnFault:          string(api.OnFaultNone),
		RemedyBudget:     "1",
		MetricsPodLabels: true,
	}
}

func isOff(setting string) bool { return strings.EqualFold(setting, Off) }

// health reads the settings that decide verdicts.
func (c Config) health() (health.Config, error) {
	failOn, err := model.ParseFailOn(c.FailOn)
	if err != nil {
		return health.Config{}, fmt.Errorf("--fail-on: %w", err)
	}
	config := health.Config{NodeName: c.NodeName, FailOn: failOn, BootID: bootID(c.ProcRoot), MaxIncidents: maxIncidents}
	config.IsAlive = func(process model.Process) bool { return isAlive(c.ProcRoot, process) }
	if c.Policy != "" {
		config.Policy, err = xid.LoadPolicy(c.Policy)
	}
	return config, err
}

// bootID falls back on the agent's own /proc: every container shares the boot.
func bootID(procRoot string) string {
	for _, root := range [...]string{procRoot, "/proc"} {
		if id, err := os.ReadFile(filepath.Join(root, "sys/kernel/random/boot_id")); err == nil {
			return strings.TrimSpace(string(id))
		}
	}
	return ""
}

func (c Config) validate() error {
	for _, required := range [...]struct{ flag, value, example string }{
		{"node-name", c.NodeName, "the node's name in Kubernetes"},
		{"listen", c.Listen, "an address such as :" + api.DefaultPort},
		{"kmsg", c.Kmsg, "a path, or off"},
		{"state-dir", c.StateDir, "a directory"},
	} {
		if required.value == "" {
			return fmt.Errorf("--%s is empty: give %s", required.flag, required.example)
		}
	}
	if !isOff(c.DCGM) && !nvml.IsEngineAddress(c.DCGM) {
		return fmt.Errorf("--dcgm: %q is not HOST:PORT: give the address of this node's host engine, such as localhost:5555, or off", c.DCGM)
	}
	switch strings.ToLower(c.Kube) {
	case "auto", "on", Off:
		return nil
	default:
		return fmt.Errorf("--kube: %q is not one of auto, on, off", c.Kube)
	}
}
