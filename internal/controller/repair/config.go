package repair

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

// Config holds the flags of repair.
type Config struct {
	Mode        string // "off", "dry-run" or "on"
	Budget      string
	StatusTaint bool
	// DrainNode moves every GPU pod, and not only those of the failed GPU.
	DrainNode bool
	// Each of these is a file with a Job, or empty.
	ResetJob, RebootJob, ReplaceJob, AcceptanceJob string
}

type mode string

const (
	off    mode = "off"
	dryRun mode = "dry-run"
	on     mode = "on"
)

// A Plan is a Config that has been read and found usable.
type Plan struct {
	namespace   string
	mode        mode
	budget      budget.Size
	statusTaint bool
	drainsNode  bool
	jobs        map[v1alpha1.Step]*batchv1.Job
}

// Load reads the files that a Config names. Its Jobs will run in namespace.
func (c Config) Load(namespace string) (*Plan, error) {
	p := &Plan{
		namespace: namespace, mode: mode(strings.ToLower(strings.TrimSpace(c.Mode))),
		statusTaint: c.StatusTaint, drainsNode: c.DrainNode, jobs: map[v1alpha1.Step]*batchv1.Job{},
	}
	if p.mode != off && p.mode != dryRun && p.mode != on {
		return nil, fmt.Errorf("--repair: %q is not one of off, dry-run, on", c.Mode)
	}
	var err error
	if p.budget, err = budget.ParseSize(c.Budget); err != nil {
		return nil, fmt.Errorf("--remedy-budget: %w", err)
	}
	for _, job := range []struct {
		step       v1alpha1.Step
		flag, path string
	}{
		{v1alpha1.Resetting, "reset-job", c.ResetJob},
		{v1alpha1.Rebooting, "reboot-job", c.RebootJob},
		{v1alpha1.AwaitingReplacement, "replace-job", c.ReplaceJob},
		{v1alpha1.Testing, "acceptance-job", c.AcceptanceJob},
	} {
		if job.path == "" {
			continue
		}
		if p.jobs[job.step], err = readJob(job.path); err != nil {
			return nil, fmt.Errorf("--%s %s: %w", job.flag, job.path, err)
		}
	}
	return p, nil
}

func readJob(path string) (*batchv1.Job, error) {
	const largest = 1 << 20
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // without the path again
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(textfile.Decode(file), largest+1))
	if err != nil {
		return nil, err
	}
	if len(text) > largest {
		return nil, errors.New("it is larger than 1 MiB, and so than any Job")
	}
	var job batchv1.Job
	switch err := yaml.UnmarshalStrict(text, &job); {
	case !strings.EqualFold(job.Kind, "Job") && (err == nil || job.Kind != ""):
		return nil, fmt.Errorf("its kind is %q: give one Job", job.Kind)
	case err != nil:
		return nil, err
	case len(job.Spec.Template.Spec.Containers) == 0:
		return nil, errors.New("the Job has no container")
	}
	return &job, nil
}
