//go:build deploy

package deploy

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

type scrapeConfig struct {
	Name          string         `json:"job_name"`
	HonorLabels   bool           `json:"honor_labels"`
	Relabelings   []relabeling   `json:"relabel_configs"`
	Targets       []staticConfig `json:"static_configs"`
	Authorization *authorization `json:"authorization,omitempty"`
}

type authorization struct {
	Type        string `json:"type,omitempty"`
	Credentials string `json:"credentials,omitempty"`
	File        string `json:"credentials_file,omitempty"`
}

type relabeling struct {
	Action       string   `json:"action,omitempty"`
	SourceLabels []string `json:"source_labels,omitempty"`
	Regex        string   `json:"regex,omitempty"`
	TargetLabel  string   `json:"target_label,omitempty"`
	Replacement  string   `json:"replacement,omitempty"`
}

type staticConfig struct {
	Targets []string          `json:"targets"`
	Labels  map[string]string `json:"labels"`
}

// scrapeWays returns the ways to scrape an agent, each as a cluster of its own:
// the chart's PodMonitor, the plain example, and a stranger's that does not
// honour labels. A static target stands in for Kubernetes' discovery, and
// tokenFile for the Secret, wherever a way asks for one.
func scrapeWays(t *testing.T, address, tokenFile string) []scrapeConfig {
	t.Helper()
	endpoint := renderMonitoring[struct {
		Spec struct {
			PodMetricsEndpoints []struct {
				HonorLabels   bool
				Authorization *struct{ Type string }
				Relabelings   []struct {
					Action                          string
					SourceLabels                    []string
					Regex, TargetLabel, Replacement string
				}
			}
		}
	}](t, "podmonitor", "podMonitor.enabled=true").Spec.PodMetricsEndpoints[0]
	operator := scrapeConfig{Name: "operator", HonorLabels: endpoint.HonorLabels}
	for _, step := range endpoint.Relabelings {
		operator.Relabelings = append(operator.Relabelings, relabeling(step))
	}
	if endpoint.Authorization != nil {
		operator.Authorization = &authorization{Type: endpoint.Authorization.Type, File: tokenFile}
	}
	plain := parseAs[struct {
		Jobs []scrapeConfig `json:"scrape_configs"`
	}](t, textOf(t, checkout, "deploy/monitoring/prometheus.yaml")).Jobs[0]
	if plain.Authorization != nil {
		plain.Authorization.File = tokenFile
	}

	ways := []scrapeConfig{operator, plain, {Name: "stranger"}}
	for i, way := range ways {
		labels := map[string]string{
			"cluster": way.Name, "__meta_kubernetes_pod_node_name": simnode.Name, "__meta_kubernetes_pod_container_port_name": "http",
		}
		if way.Name != plain.Name {
			labels["namespace"], labels["pod"], labels["container"] = "gpuwitness", "gpuwitness-x7k2p", "agent"
		}
		ways[i].Targets = []staticConfig{{Targets: []string{address}, Labels: labels}}
	}
	return ways
}

type prometheus struct {
	*daemon
	t *testing.T
}

// startPrometheus runs the rules as shipped, only more often.
func startPrometheus(t *testing.T, ways []scrapeConfig) prometheus {
	t.Helper()
	dir := t.TempDir()
	rules, err := filepath.Abs(rulesPath)
	noError(t, err)
	jobs, err := yaml.Marshal(ways)
	noError(t, err)
	config := fmt.Sprintf("global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [%q]\nscrape_configs:\n%s", rules, jobs)
	noError(t, os.WriteFile(filepath.Join(dir, "config.yaml"), []byte(config), 0o600))
	cmd := exec.CommandContext(t.Context(), "prometheus", "--config.file=config.yaml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	cmd.Dir = dir
	return prometheus{startDaemon(t, cmd), t}
}

// query returns the result's rows, sorted: the named labels' values, and the
// sample's for the name "value".
func (p prometheus) query(expr string, at time.Time, columns ...string) (rows []string, err error) {
	p.t.Helper()
	answer, err := getJSON[struct {
		Data struct {
			Result []struct {
				Metric map[string]string
				Value  [2]any // a number and a string
			}
		}
	}](p.t, p.daemon, "/api/v1/query?"+url.Values{"query": {expr}, "time": {at.Format(time.RFC3339Nano)}}.Encode())
	for _, sample := range answer.Data.Result {
		sample.Metric["value"] = fmt.Sprint(sample.Value[1])
		var cells []string
		for _, column := range columns {
			if cell := sample.Metric[column]; cell != "" {
				cells = append(cells, cell)
			}
		}
		rows = append(rows, strings.Join(cells, " "))
	}
	slices.Sort(rows)
	return rows, err
}

// A table is what a query must return.
type table struct {
	columns string
	rows    []string
}

func (p prometheus) check(expr string, at time.Time, want table) error {
	p.t.Helper()
	got, err := p.query(expr, at, strings.Fields(want.columns)...)
	if diff := cmp.Diff(want.rows, got); err == nil && diff != "" {
		return fmt.Errorf("%s\n-want +got:\n%s", expr, diff)
	}
	return err
}

func (p prometheus) await(expr, columns string, rows ...string) {
	p.t.Helper()
	awaitNoError(p.t, func() error { return p.check(expr, time.Now(), table{columns, rows}) })
}

// awaitEvaluation waits until the rules have run from start to end after now.
func (p prometheus) awaitEvaluation(recorded string) {
	p.t.Helper()
	for range 2 {
		p.await(fmt.Sprintf("group(timestamp(%s) > %f)", recorded, float64(time.Now().UnixMilli())/1000), "value", "1")
	}
}
