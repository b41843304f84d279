package controller

import (
	"fmt"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

func TestRetentionDropsTheOldAndTheLeastMissedAndNeverARepair(t *testing.T) {
	const day = 24 * time.Hour
	now := time.Now()
	var incidents []v1alpha1.GPUIncident
	add := func(name, node, state, action string, age time.Duration, hasEnded bool) *v1alpha1.GPUIncident {
		at := metav1.NewTime(now.Add(-age))
		incident := v1alpha1.GPUIncident{
			ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: at}, Spec: v1alpha1.Spec{Node: node, State: state, Action: action},
		}
		if hasEnded {
			incident.Spec.Until = &at
		}
		incidents = append(incidents, incident)
		return &incidents[len(incidents)-1]
	}
	add("old", "a", "failed", "replace-gpu", 91*day, true)
	add("old and lasting", "a", "failed", "reset-gpu", 91*day, false)
	add("old and under repair", "a", "failed", "reset-gpu", 91*day, true).Status.Repair.Step = v1alpha1.Testing
	add("of a node long gone", "b", "failed", "reset-gpu", 99*day, false).Status.NodeGone = new(metav1.NewTime(now.Add(-91 * day)))
	add("to replace", "c", "failed", "replace-gpu", 80*day, true)
	add("failure", "c", "failed", "reset-gpu", 2*day, true)
	add("hot", "c", "degraded", "inspect", day, true)
	surplus := func(count int) (names []string) {
		for _, incident := range (Retention{90 * day, count}).surplus(incidents, now) {
			names = append(names, incident.Name)
		}
		return slices.Sorted(slices.Values(names))
	}
	for count, want := range map[int][]string{
		1000: {"of a node long gone", "old"},
		4:    {"hot", "of a node long gone", "old"},
		1:    {"failure", "hot", "of a node long gone", "old", "to replace"},
	} {
		if got := surplus(count); !slices.Equal(got, want) {
			t.Errorf("to keep %d it drops %q, want %q", count, got, want)
		}
	}

	for i := range mostPerNode + 1 {
		add(fmt.Sprint("flood ", i), "d", "degraded", "inspect", time.Duration(i)*time.Second, false)
	}
	if got, want := surplus(1000), []string{fmt.Sprint("flood ", mostPerNode), "of a node long gone", "old"}; !slices.Equal(got, want) {
		t.Errorf("it drops %q, want %q", got, want)
	}
}
