package pending

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
)

// The helpers here write saved objects, as YAML flow mappings.

// node has 8 CPUs and 32Gi. With gpus "4/3", it has four GPUs and offers three.
// A part replaces the labels, the spec or the conditions.
func node(name, gpus string, parts ...string) string {
	part := func(key, otherwise string) string {
		if i := slices.IndexFunc(parts, func(part string) bool { return strings.HasPrefix(part, key+":") }); i >= 0 {
			return parts[i]
		}
		return key + ": " + otherwise
	}
	has, offers, _ := strings.Cut(gpus, "/")
	room := func(gpus string) string {
		if gpus != "" && !strings.Contains(gpus, ":") {
			gpus = "nvidia.com/gpu: " + gpus
		}
		return "{cpu: 8, memory: 32Gi, pods: 3, " + strings.ReplaceAll(gpus, "~", "nvidia.com/") + "}"
	}
	return fmt.Sprintf("{kind: Node, metadata: {name: %s, %s}, %s, status: {capacity: %s, allocatable: %s, %s}}",
		name, part("labels", "{kubernetes.io/hostname: "+name+"}"), part("spec", "{}"), room(has), room(cmp.Or(offers, has)), part("conditions", "[]"))
}

func taint(key string) string { return "spec: {taints: [{key: " + key + ", effect: NoSchedule}]}" }

func asks(limits string) string {
	return "containers: [{name: main, resources: {limits: {" + limits + "}}}]"
}

func gpus(count int) string { return asks(fmt.Sprint("nvidia.com/gpu: ", count)) }

// running is a pod with the same namespace and labels as the one that waits.
func running(name, node, spec string) string {
	return fmt.Sprintf("{kind: Pod, metadata: {name: %s, namespace: ml, labels: {app: train}}, spec: {nodeName: %s, %s}, status: {phase: Running}}", name, node, spec)
}

func event(kind, name, reason, message string) string {
	namespace := "ml"
	if kind == "Node" {
		namespace = ""
	}
	return fmt.Sprintf("{kind: Event, involvedObject: {kind: %s, namespace: %q, name: %s}, reason: %s, message: %q}", kind, namespace, name, reason, message)
}

func load(t *testing.T, documents ...string) *cluster.Objects {
	t.Helper()
	contents, err := saved.Read([]string{"-"}, strings.NewReader("---\n"+strings.Join(documents, "\n---\n")))
	if err != nil {
		t.Fatal(err)
	}
	return &contents.Objects
}

// A wait is the pod ml/train, what is around it, and what explains it.
type wait struct {
	name string
	// spec asks for one GPU, if it is empty. meta and status add to the pod's own.
	spec, meta, status string
	// said is the scheduler's message, or only its clauses.
	said    string
	objects []string
	// want is the first finding's "LAYER CAUSE", and then words from anywhere in the
	// answer, parted by "|". One after "!" must not be there.
	want string

	classes []resourcev1.DeviceClass
}

func (w wait) explain(t *testing.T, hasAllPods bool) Answer {
	t.Helper()
	said, conditions := w.said, "[]"
	if said != "" && said[0] >= '1' && said[0] <= '9' {
		said = "0/9 nodes are available: " + said + "."
	}
	if said != "" {
		conditions = fmt.Sprintf(`[{type: PodScheduled, status: "False", message: %q}]`, said)
	}
	pod := fmt.Sprintf("{kind: Pod, metadata: {name: train, namespace: ml, %s}, spec: {%s}, status: {phase: Pending, conditions: %s, %s}}",
		cmp.Or(w.meta, "labels: {app: train}"), cmp.Or(w.spec, gpus(1)), conditions, w.status)
	objects := load(t, append([]string{pod}, w.objects...)...)
	objects.HasAllPods = hasAllPods
	objects.DeviceClasses = w.classes
	return Explain(&objects.Pods[0], objects)
}

func wantEach(t *testing.T, hasAllPods bool, waits []wait) {
	t.Helper()
	for _, w := range waits {
		t.Run(w.name, func(t *testing.T) {
			answer := w.explain(t, hasAllPods)
			wantFirst(t, answer.Findings, w.want)
			checkPromises(t, answer)
		})
	}
}

// contradictions gives, for each thing that can be ruled out, words of the causes that blame it.
var contradictions = map[string]string{
	"node selectors": "mismatch", "taints": "taint|degraded", "cordoned or unready nodes": "cordoned|not-ready|pressure",
	"a request that no node could hold": "too-large|wrong-resource|no-gpu", "the device plugin and unhealthy GPUs": "plugin|unhealthy|gpu-failed|degraded",
	"GPUs in use": "gpus-in-use|fragmented|insufficient-gpu|gang-waiting", "CPU and memory": "insufficient-(cpu|memory)|stranded", "pod affinity and spread": "affinity|spread",
}

// checkPromises holds that no finding is ruled out too, and that no fix is to ask the same again.
func checkPromises(t *testing.T, answer Answer) {
	t.Helper()
	for _, found := range answer.Findings {
		for _, name := range answer.RuledOut {
			if regexp.MustCompile(contradictions[name]).MatchString(found.Cause) {
				t.Errorf("it finds %s, and rules out %s", found.Cause, name)
			}
		}
		if slices.Contains(found.Fix, "kubectl gpuwitness why -n ml train") {
			t.Errorf("the fix of %s is the question itself", found.Cause)
		}
	}
}

func wantFirst(t *testing.T, findings []finding.Finding, want string) {
	t.Helper()
	data, _ := json.MarshalIndent(findings, "", " ")
	text, words := strings.ReplaceAll(string(data), `\"`, `"`), strings.Split(want, "|")
	if len(findings) == 0 || string(findings[0].Layer)+" "+findings[0].Cause != words[0] {
		t.Fatalf("want %s first:\n%s", words[0], text)
	}
	for _, word := range words[1:] {
		if unwanted, isUnwanted := strings.CutPrefix(word, "!"); isUnwanted == strings.Contains(text, unwanted) {
			t.Errorf("want %q:\n%s", word, text)
		}
	}
	if strings.Contains(text, "%!") || strings.Contains(text, `": null`) || len(findings[0].Fix) == 0 {
		t.Errorf("the answer has a bad format, a null or no fix:\n%s", text)
	}
}
