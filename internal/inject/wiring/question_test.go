package wiring

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

func TestOnlyAProbeThatIsSureToFailHasAQuestion(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"}}
	own := &Question{Container: "a", SendsAge: true}
	for handler, want := range map[string]*Question{
		"exec: {command: [gpuwitness-probe, live]}":                                               own,
		"exec: {command: [gpuwitness-probe, live, --port, '9000', --devices, --timeout=500ms]}":   own,
		"exec: {command: [gpuwitness-probe, live, --also-timeout, 5s, --, sh, -c, 'a || b; c']}":  own,
		"exec: {command: [gpuwitness-probe, live, --also, 'http://:1/health?a=b&c=d']}":           own,
		`exec: {command: [sh, -c, 'exec gpuwitness-probe live --namespace "$NS" --pod "$NAME"']}`: own,
		"exec: {command: [gpuwitness-probe, live, --container, b, --fail-on, Hardware]}":          {Container: "b", FailOn: "hardware"},
		"httpGet: {port: 9479, path: '/probe/live?scope=node'}":                                   {WholeNode: true},
		"httpGet: {port: 9479, path: '/probe/live?namespace=ml&pod=train'}":                       {},

		"exec: {command: [check]}":                                                   nil,
		"exec: {command: [gpuwitness-probe, ready]}":                                 nil,
		"exec: {command: [sh, -c, 'gpuwitness-probe live || true']}":                 nil,
		"exec: {command: [sh, -c, 'gpuwitness-probe live; exit 0']}":                 nil,
		"exec: {command: [sh, -c, '! gpuwitness-probe live']}":                       nil,
		"exec: {command: [gpuwitness-probe, live, --failon, any]}":                   nil,
		"exec: {command: [gpuwitness-probe, live, --fail-on, all]}":                  nil,
		"exec: {command: [gpuwitness-probe, live, --scope, node]}":                   nil,
		"exec: {command: [gpuwitness-probe, live, --timeout, '2']}":                  nil,
		"exec: {command: [gpuwitness-probe, live, --also-timeout, 0s]}":              nil,
		"exec: {command: [gpuwitness-probe, live, --port, http]}":                    nil,
		"exec: {command: [gpuwitness-probe, live, --age, '5']}":                      nil,
		"exec: {command: [gpuwitness-probe, live, --pod, train]}":                    nil,
		"exec: {command: [gpuwitness-probe, live, --namespace, ml, --pod, another]}": nil,
		"httpGet: {port: 9479, path: '/probe/live?namespace=ml&pod=another'}":        nil,
	} {
		var container corev1.Container
		text := "{name: a, env: [{name: GPUWITNESS_HOST, value: node}], livenessProbe: {" + handler + "}}"
		if err := yaml.UnmarshalStrict([]byte(text), &container); err != nil {
			t.Fatal(err)
		}
		if got, ok := QuestionOf(pod, &container); ok != (want != nil) || ok && got != *want {
			t.Errorf("%s: got %+v, %t; want %+v", handler, got, ok, want)
		}
	}
}
