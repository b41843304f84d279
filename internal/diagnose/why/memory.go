package why

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const amount = `([\d.]+) (bytes|[KMG]iB)`

// What PyTorch says of the GPU's memory, in its older and newer words.
var (
	totalMemory = regexp.MustCompile(`total capac\w+ of ` + amount + `|` + amount + ` total capacity`)
	freeMemory  = regexp.MustCompile(amount + ` (?:is )?free`)
	ownMemory   = []*regexp.Regexp{
		regexp.MustCompile(`this process has ` + amount),
		regexp.MustCompile(amount + ` reserved in total`),
		regexp.MustCompile(amount + ` is allocated by PyTorch`),
	}
	idleMemory = regexp.MustCompile(amount + ` is reserved by PyTorch but unallocated`)
)

func gibibytes(pattern *regexp.Regexp, line string) (float64, bool) {
	match := slices.DeleteFunc(pattern.FindStringSubmatch(line), func(part string) bool { return part == "" })
	if len(match) != 3 {
		return 0, false
	}
	number, err := strconv.ParseFloat(match[1], 64)
	return number / map[string]float64{"bytes": 1 << 30, "KiB": 1 << 20, "MiB": 1 << 10, "GiB": 1}[match[2]], err == nil
}

// heldByOthers returns the GiB that are neither free nor the process's own.
func heldByOthers(line string) (others, total float64) {
	total, hasTotal := gibibytes(totalMemory, line)
	free, hasFree := gibibytes(freeMemory, line)
	for i, pattern := range ownMemory {
		own, hasOwn := gibibytes(pattern, line)
		if i == len(ownMemory)-1 {
			idle, _ := gibibytes(idleMemory, line)
			own += idle
		}
		if hasTotal && hasFree && hasOwn {
			return total - free - own, total
		}
	}
	return 0, total
}

// whoseMemory tells a process that filled the GPU from one that found it full.
func (p *podAnalyzer) whoseMemory(c container, line string, said finding.Evidence) rankedFinding {
	// A process's own context and libraries take memory that PyTorch does not count.
	const overhead, share = 2, 0.25
	others, total := heldByOthers(line)
	isOwnUse := others < overhead || others < total*share
	if profile := c.migProfile(); profile != "" && isOwnUse {
		return p.aboutContainer(c, diagnosis{model.LayerApplication, cudaOOM.cause, "ran out of GPU memory in its MIG instance, " + profile + ", which has only a part of the GPU's.", []string{
			"# Use a smaller batch, context or model, or ask for a larger MIG profile or a whole GPU.", "{logs}",
		}}, said)
	}
	if isOwnUse {
		return p.aboutContainer(c, cudaOOM, said)
	}
	evidence := []finding.Evidence{said}
	who := "another pod that shares the GPU, or another process of this one"
	if p.sharesGPUs() {
		who = "most likely a neighbour, since node {node} shares its GPUs between pods"
	}
	for _, gpu := range p.heldGPUs() {
		for _, holder := range gpu.Holders {
			if holder.MemoryBytes != nil && !p.isNamedIn(holder.Container, time.Time{}) {
				evidence = append(evidence,
					evidencef(time.Time{}, "Pod %s/%s holds %.1f GiB of the same GPU now.", holder.Namespace, holder.Pod, float64(*holder.MemoryBytes)/(1<<30)))
			}
		}
	}
	return p.aboutContainer(c, diagnosis{
		model.LayerApplication, "gpu-memory-taken",
		fmt.Sprintf("ran out of GPU memory because something else held about %.1f GiB of the GPU's %.1f GiB: %s.", others, total, who),
		[]string{
			"# See what else holds memory; on node {node}: nvidia-smi",
			"# Time-slicing does not divide memory. Cap each sharer's use, or give this pod a whole GPU or a MIG instance.",
		},
	}, evidence...)
}

// migProfile returns the profile that a container asks for by name, such as "1g.10gb".
func (c container) migProfile() string {
	for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
		if profile, ok := strings.CutPrefix(string(name), "nvidia.com/mig-"); ok {
			return profile
		}
	}
	return ""
}

func (p *podAnalyzer) sharesGPUs() bool {
	if p.node == nil {
		return false
	}
	labels := p.node.Labels
	replicas, _ := strconv.Atoi(labels["nvidia.com/gpu.replicas"])
	strategy := labels["nvidia.com/gpu.sharing-strategy"] + labels["cloud.google.com/gke-gpu-sharing-strategy"]
	return replicas > 1 || strategy != "" && strategy != "none" || strings.HasSuffix(labels["nvidia.com/gpu.product"], "-SHARED")
}
