package rdma

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// A route is a default route.
type route struct {
	via    string
	metric uint64
}

// defaultInterfaces returns the interface of the preferred default route, and those that it is built
// on, as a bond or a VLAN is. Compute NICs often have default routes too, with higher metrics.
func (s *Source) defaultInterfaces() (names []string) {
	var routes []route
	for _, process := range [...]string{filepath.Join(s.ProcRoot, "1"), s.ProcRoot} { // the host's first process, or else the agent
		if len(routes) == 0 {
			routes = defaultRoutes(process)
		}
	}
	if len(routes) == 0 {
		return nil
	}
	best := slices.MinFunc(routes, func(a, b route) int { return int(a.metric) - int(b.metric) })
	names = []string{best.via}
	for i := 0; i < len(names); i++ {
		files, _ := sysfs.List(s.SysRoot, "class/net", names[i])
		for _, file := range files {
			if lower, ok := strings.CutPrefix(file, "lower_"); ok && !slices.Contains(names, lower) {
				names = append(names, lower)
			}
		}
	}
	return names
}

// defaultRoutes returns IPv4's, or else IPv6's.
func defaultRoutes(process string) (routes []route) {
	if proc, err := procfs.NewFS(process); err == nil {
		lines, _ := proc.NetRoute()
		for _, line := range lines {
			if line.Destination == 0 && line.Mask == 0 {
				routes = append(routes, route{line.Iface, uint64(line.Metric)})
			}
		}
	}
	if len(routes) > 0 {
		return routes
	}
	const prefixLength, metric, via = 1, 5, 9 // the columns, from ipv6_route_native_seq_show in Linux
	table, _ := os.ReadFile(filepath.Join(process, "net/ipv6_route"))
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > via && fields[prefixLength] == "00" && fields[via] != "lo" {
			cost, _ := strconv.ParseUint(fields[metric], 16, 32)
			routes = append(routes, route{fields[via], cost})
		}
	}
	return routes
}
