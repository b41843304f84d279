package fakecluster

import (
	"k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// A Cluster has the definition of GPUIncident, unless its group is among AbsentGroups.
func init() { runtime.Must(v1alpha1.AddToScheme(scheme.Scheme)) }
