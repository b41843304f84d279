//go:build e2e

package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// The quota has room for exactly the server, and the LimitRange allows nothing smaller.
const addProbeLimits = `
{apiVersion: v1, kind: ResourceQuota, metadata: {name: compute}, spec: {hard: {requests.cpu: 300m, limits.cpu: 300m, requests.memory: 64Mi, limits.memory: 64Mi}}}
---
{apiVersion: v1, kind: LimitRange, metadata: {name: range}, spec: {limits: [{type: Container, min: {cpu: 300m, memory: 64Mi}}]}}
`

// The server listens on its pod's address alone, as an httpGet probe allows. Its
// path has what the kubelet would expand in a command, and its variables would stop any Go program.
const addProbeServer = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: folded}
spec:
  selector: {matchLabels: {app: folded}}
  template:
    metadata: {labels: {app: folded}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: busybox:e2e
          command: [sh, -c, "trap 'exit 143' TERM; cd /dev/shm; touch 'up$$$$'; busybox httpd -f -p $IP:8000 & wait"]
          env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}, {name: GOMEMLIMIT, value: 4Gi}, {name: GODEBUG, value: fips140=1}]
          ports: [{name: web, containerPort: 8000}]
          resources: {limits: {nvidia.com/gpu: 1, cpu: 300m, memory: 64Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /up$$, port: web}, periodSeconds: 1, failureThreshold: 100}
          livenessProbe: {httpGet: {path: /up$$, port: web}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 2}
`

func TestAddProbeKeepsTheServersOwnCheckAndItsQoSClass(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 1})
	// As on a hardened host. This mount is the test node's own.
	mustRun(t, "mount", "-o", "remount,bind,noexec", "/var/lib")
	t.Cleanup(func() {
		if _, err := run(nil, "mount", "-o", "remount,bind,exec", "/var/lib"); err != nil {
			t.Error(err)
		}
	})
	image := n.agentPod().Spec.Containers[0].Image
	changed, err := run(strings.NewReader(addProbeServer), "kubectl", "gpuwitness", "add-probe", "--image", image, "--agent-port", "9479", "--readiness")
	if err != nil {
		t.Fatal(err)
	}
	mustApplyText(t, addProbeLimits+"---"+changed, "-n", n.namespace)
	server := &workload{t: t, namespace: n.namespace, name: "folded"}
	n.settle(server)
	if class := server.getPod().Status.QOSClass; class != corev1.PodQOSGuaranteed {
		t.Errorf("the QoS class is %s, want Guaranteed", class)
	}

	n.raise(server.gpu(), 31, server.pid())
	if message := server.wantRestart(); !hasLine(message, "Xid 31") {
		t.Errorf("the termination message is %q, want it to name Xid 31", message)
	}

	server.wantReady(true)
	wantUndisturbed(t, 1, server)
	server.exec("rm", "/dev/shm/up$$")
	server.wantDescribed("Liveness probe failed", "the application's check", "404")
}

// The other recipes are a patch, and one that needs Cilium's CRDs.
func TestAPIServerAcceptsTheRecipesOfBuiltInKinds(t *testing.T) {
	const recipes = "../../deploy/recipes/"
	got := kubectl(t, "create", "-n", "default", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o", "name",
		"-f", recipes+"training-job.yaml", "-f", recipes+"networkpolicy.yaml")
	if want := "job.batch/train\nnetworkpolicy.networking.k8s.io/allow-gpuwitness-probe\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
