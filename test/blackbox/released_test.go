package blackbox

import (
	"context"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// These are the names in the manual of the first release. Users' manifests, scripts and
// alerts depend on them, so a name may be added to the product but never taken from a list.

var releasedFlags = strings.Fields(`
	node-name listen kube kubeconfig pod-resources-dir device-plugins-dir kmsg nvml-library driver-root dcgm dcgm-library
	proc-root sys-root state-dir policy fail-on metrics-pod-labels repair-condition remedy remedy-dry-run remedy-budget`)

var releasedRoutes = strings.Fields(`
	/gpus /metrics /healthz /readyz /incidents?since=3d&gpu=0&limit=5&namespace=ml&pod=chat
	/probe/live?namespace=ml&pod=idle&container=main&age=0&fail-on=fatal /probe/ready?uid=1 /probe/live?scope=node&fail-on=none`)

var releasedSources = []model.SourceName{"kmsg", "nvml", "dcgm", "podresources", "kubernetes"}

// The fields of each object in /gpus and /incidents, by its path.
var releasedFields = map[string]string{
	"gpus":                      "node driverVersion sources journal devicePlugin unresolved gpus",
	"gpus.sources":              "state detail",
	"gpus.journal":              "state detail",
	"gpus.devicePlugin":         "state since cause detail lastGap",
	"gpus.devicePlugin.lastGap": "began seconds cause",
	"gpus.unresolved":           "resource device namespace pod uid container",
	"gpus.gpus": `index uuid pci model serial vbios state action advice reasons offered mismatch xids holders readAt lost
		temperatureCelsius power memory ecc remaps recoveryAction throttling pcie nvlinks fabric mig processes`,
	"gpus.gpus.holders": "namespace pod uid container owner devices memoryBytes since",
	"gpus.gpus.power":   "watts limitWatts",
	"gpus.gpus.memory":  "usedBytes totalBytes",
	"gpus.gpus.ecc": `volatileCorrected volatileUncorrected aggregateCorrected aggregateUncorrected
		sramCorrected sramUncorrected sramThresholdExceeded`,
	"gpus.gpus.remaps":    "rowsCorrectable rowsUncorrectable pagesSingleBit pagesDoubleBit pending failed",
	"gpus.gpus.pcie":      "generation maxGeneration width maxWidth replays",
	"gpus.gpus.nvlinks":   "up down errors",
	"gpus.gpus.mig":       "uuid profile gi ci",
	"gpus.gpus.processes": "pid podUID memoryBytes mps",

	"incidents": "incidents truncated",
	"incidents.incidents": `id firstSeen lastSeen gpu gpuIndex pci switch codes count cause meaning reach state action advice
		containers drill historic note lines`,
	"incidents.incidents.containers": "namespace pod uid container owner role",
}

const (
	gpuLabels = " gpu UUID pci_bus_id device modelName"
	podLabels = " namespace pod container"
)

// The labels of each metric. All have "hostname" too.
var releasedMetrics = map[string]string{
	"xids_total":                             "xid" + gpuLabels,
	"gpu_state":                              "state" + gpuLabels,
	"gpu_action":                             "action" + gpuLabels,
	"gpu_mismatch":                           "kind" + gpuLabels,
	"last_incident_timestamp_seconds":        "cause layer action" + gpuLabels,
	"container_faulted":                      gpuLabels + podLabels,
	"container_last_fault_timestamp_seconds": "role cause layer" + gpuLabels + podLabels,
	"probe_silent":                           podLabels,
	"device_plugin_registered":               "",
	"source_up":                              "source",
	"blind":                                  "",
	"probes_total":                           "check verdict",
	"queue_length":                           "",
	"queue_capacity":                         "",
	"kmsg_dropped_records_total":             "",
	"event_writes_total":                     "result",
	"build_info":                             "version",
}

// Other tests provoke these Events and conditions, and find them by the same constants.
var releasedClusterNames = map[string]string{
	"GPUXidError":              api.ReasonXid,
	"GPUSXidError":             api.ReasonSXid,
	"GPUFailed":                api.ReasonFailed,
	"GPUDegraded":              api.ReasonDegraded,
	"GPURecovered":             api.ReasonRecovered,
	"GPUDrill":                 api.ReasonDrill,
	"GPUDevicePluginDown":      api.ReasonPluginDown,
	"GPUDevicePluginRecovered": api.ReasonPluginRecovered,
	"GPUStillOffered":          api.ReasonStillOffered,
	"GPUWithheld":              api.ReasonWithheld,
	"GPUJournalProblem":        api.ReasonJournal,
	"GPUMonitoringBlind":       api.ReasonBlind,
	"GPUProbeSilent":           api.ReasonProbeSilent,
	"GPUNodeTainted":           api.ReasonTainted,
	"GPUNodeUntainted":         api.ReasonUntainted,
	"GPUPodEvicted":            api.ReasonEvicted,
	"GPURemedyRefused":         api.ReasonRemedyRefused,
	"GPURemedyDryRun":          api.ReasonRemedyDryRun,

	"GPUProblem":             api.NodeGPUProblem,
	"GPUDevicePluginProblem": api.NodePluginProblem,
	"gpuwitness.io/GPUFault": api.PodGPUFault,

	"gpuwitness.io/gpu-failed": api.TaintGPUFailed,
	"gpuwitness.io/on-fault":   api.KeyOnFault,
	"gpuwitness.io/incident":   api.AnnotationIncident,
}

func TestReleasedEventsAndConditionsKeepTheirNames(t *testing.T) {
	for released, now := range releasedClusterNames {
		if now != released {
			t.Errorf("%s has become %s", released, now)
		}
	}
}

func TestReleasedFlagsExist(t *testing.T) {
	help, _, _ := output(t, command(t.Context(), "gpuwitness", "agent", "--help"))
	for _, flag := range releasedFlags {
		if !regexp.MustCompile(`(?m)^ +--` + flag + ` `).MatchString(help) {
			t.Errorf("--%s is gone", flag)
		}
	}
}

// variableOf turns "--fail-on=any" into "GPUWITNESS_FAIL_ON=any".
func variableOf(flag string) string {
	name, value, _ := strings.Cut(strings.TrimPrefix(flag, "--"), "=")
	return "GPUWITNESS_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_")) + "=" + value
}

func TestReleasedVariablesSetUpAnAgent(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startPlugin()
	log, err := os.Create(n.log)
	n.must(err)
	defer log.Close()
	n.agent = command(context.Background(), n.program, "agent")
	for _, flag := range append(n.AgentFlags(), "--listen=127.0.0.1:0") {
		n.agent.Env = append(n.agent.Env, variableOf(flag))
	}
	n.agent.Stderr = log
	n.must(n.agent.Start())
	t.Cleanup(n.stop)

	n.awaitListening()
	for _, name := range []string{"kmsg", "nvml", "podresources"} {
		n.awaitSource(name, "ok")
	}
	n.awaitPlugin("registered")
	wantContains(t, n.order(0, "clear", "0"), n.GPUs[0].UUID)
	if node := n.gpus().Node; node != simnode.Name {
		t.Errorf("the node is %q", node)
	}
}

func TestReleasedVariablesAreChecked(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	for flag := range strings.FieldsSeq("dcgm policy fail-on metrics-pod-labels repair-condition remedy remedy-dry-run remedy-budget") {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		cmd := command(ctx, "gpuwitness", append([]string{"agent", "--listen=127.0.0.1:0"}, n.AgentFlags()...)...)
		cmd.Env = append(cmd.Env, variableOf(flag+"=nonsense"))
		if _, stderr, code := output(t, cmd); code <= 0 || !strings.Contains(stderr, "nonsense") {
			t.Errorf("with %s, the agent exits %d: %s", variableOf(flag+"=nonsense"), code, stderr)
		}
		cancel()
	}
}

// This reads the types, since no one node has every optional field.
func TestReleasedJSONFieldsExist(t *testing.T) {
	found := map[string]bool{}
	listFields(reflect.TypeFor[api.GPUs](), "gpus", found)
	listFields(reflect.TypeFor[api.Incidents](), "incidents", found)
	for path, fields := range releasedFields {
		for field := range strings.FieldsSeq(fields) {
			if !found[path+"."+field] {
				t.Errorf("%s.%s is gone", path, field)
			}
		}
	}
}

func listFields(of reflect.Type, path string, found map[string]bool) {
	switch of.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		listFields(of.Elem(), path, found)
	case reflect.Struct:
		for field := range of.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
				found[path+"."+name] = true
				listFields(field.Type, path+"."+name, found)
			} else if field.Anonymous {
				listFields(field.Type, path, found)
			}
		}
	default:
	}
}

func TestReleasedRoutesAndMetricsAnswer(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.addPod("chat", n.GPUs[0].UUID)
	n.startPlugin()
	pod := runningPod("chat", nil)
	pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
		ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"/gpuwitness/gpuwitness-probe", "live"}}},
	}
	n.startReady(allSources, n.startAPIServer(nil, pod).flags...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))

	for _, route := range releasedRoutes {
		if got := n.get(route); got.status != http.StatusOK {
			t.Errorf("%s answers %+v", route, got)
		}
	}
	for _, name := range releasedSources {
		if n.gpus().Sources[name].State == "" {
			t.Errorf("the source %s is gone", name)
		}
	}
	for name, labels := range releasedMetrics {
		var series []string
		n.await("gpuwitness_"+name, func() bool {
			series = regexp.MustCompile(`(?m)^gpuwitness_` + name + `\{.*`).FindStringSubmatch(n.get("/metrics").body)
			return series != nil
		})
		for label := range strings.FieldsSeq(labels + " hostname") {
			if !strings.Contains(strings.Replace(series[0], "{", ",", 1), ","+label+`="`) {
				t.Errorf("the label %s is gone from %s", label, series[0])
			}
		}
	}
}
