package api

import (
	"context"
	"time"
)

// A DrillRequest names the container to fail. With no pod, it fails none.
type DrillRequest struct {
	Namespace string        `json:"namespace,omitempty"`
	Pod       string        `json:"pod,omitempty"`
	Container string        `json:"container,omitempty"`
	For       time.Duration `json:"for"`
}

// Drilled answers a DrillRequest.
type Drilled struct {
	Container Container `json:"container,omitzero"`
	Warnings  []string  `json:"warnings,omitempty"`
}

// Drill has the agent raise a pretend fault.
func (a Admin) Drill(ctx context.Context, request DrillRequest) (Drilled, error) {
	return post[Drilled](ctx, a, "/drill", request)
}
