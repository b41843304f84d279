//go:build deploy

package deploy

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// releasedValues are in users' values files. Add to this list, and never remove from it.
const releasedValues = `
	preset image.repository image.tag image.digest image.pullPolicy imagePullSecrets failOn policy repairCondition
	remedy.taint remedy.evict remedy.dryRun remedy.budget injection.enabled injection.resources injection.exceptResources
	injection.claims injection.readiness injection.periodSeconds injection.timeoutSeconds injection.failureThreshold
	injection.imagePullSecrets injection.avoidCPUPinning confinement.enabled confinement.extraConditions port privileged
	runtimeClassName kmsg.enabled kmsg.path nvml.enabled nvml.library nvml.driverRoot dcgm.address dcgm.library
	hostPaths.podResources hostPaths.devicePlugins hostPaths.state metrics.podLabels podMonitor.enabled podMonitor.interval
	podMonitor.labels prometheusRule.enabled prometheusRule.labels prometheusRule.runbookURL dashboard.enabled
	dashboard.labels resources.requests.cpu resources.requests.memory resources.limits.memory nodeSelector affinity
	tolerations priorityClassName updateStrategy.type updateStrategy.rollingUpdate.maxUnavailable rbac.create
	serviceAccount.create serviceAccount.name serviceAccount.annotations fullnameOverride namespaceOverride createNamespace
	commonLabels annotations podLabels podAnnotations podSecurityContext extraArgs extraEnv extraVolumes extraVolumeMounts
	onFault cri.enabled cri.socket hostPaths.pods remedy.taintDegraded remedy.statusTaint
	repair.enabled repair.dryRun repair.drainNode repair.jobs
	controller.enabled controller.keepDays controller.keepIncidents crds.install crds.keep
`

// The schema must accept whatever values.yaml has, or no other test could render the chart.
func TestChartKeepsEveryReleasedValue(t *testing.T) {
	values := parseAs[map[string]any](t, textOf(t, chartSource, "values.yaml"))
	for name := range strings.FieldsSeq(releasedValues) {
		if _, found, _ := unstructured.NestedFieldNoCopy(values, strings.Split(name, ".")...); !found {
			t.Errorf("the chart no longer has the value %s", name)
		}
	}
}
