package conditions

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A RepairCondition is a copy of GPUProblem under the name that a node repairer
// knows. The zero value is none.
type RepairCondition struct {
	Type corev1.NodeConditionType
	// BadIsTrue says which status calls for a repair.
	BadIsTrue bool
}

// ParseRepairCondition reads TYPE=STATUS, where STATUS is the bad one.
func ParseRepairCondition(text string) (RepairCondition, error) {
	if text = strings.TrimSpace(text); text == "" {
		return RepairCondition{}, nil
	}
	name, status, _ := strings.Cut(text, "=")
	name, status = strings.TrimSpace(name), strings.ToLower(strings.TrimSpace(status))
	if status != "true" && status != "false" || len(validation.IsQualifiedName(name)) > 0 {
		return RepairCondition{}, fmt.Errorf("%q is not TYPE=True or TYPE=False: "+
			"give the condition as it reads on a broken node, such as AcceleratedHardwareReady=False", text)
	}
	reserved := []corev1.NodeConditionType{
		corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable,
		api.NodeGPUProblem,
	}
	for _, condition := range problemConditions {
		reserved = append(reserved, condition.name)
	}
	for _, taken := range reserved {
		if strings.EqualFold(name, string(taken)) {
			return RepairCondition{}, fmt.Errorf("%s is already written by Kubernetes or by the agent: "+
				"choose another type, such as AcceleratedHardwareReady=False", taken)
		}
	}
	return RepairCondition{corev1.NodeConditionType(name), status == "true"}, nil
}
