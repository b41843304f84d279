package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A subject is the container that the probe asks about.
type subject struct {
	who model.ContainerRef
	// own says that who is certainly the container that the probe runs in. Only
	// then are the probe's age and termination log that container's.
	own            bool
	terminationLog string
	// ownUID is the UID of the probe's own pod, if who gives that pod by name.
	ownUID string
}

// A sandbox such as gVisor hides the kubelet's mounts. These variables then say who is asking.
const (
	podUIDVariable    = "GPUWITNESS_POD_UID"
	containerVariable = "GPUWITNESS_CONTAINER"
)

func (p program) identity() (identity, error) {
	mountinfo, err := os.ReadFile(procFS(p.procDir).path("self", "mountinfo"))
	return findIdentity(string(mountinfo)), err
}

// subject returns the container that the flags name, or by default the probe's own.
func (p program) subject(flags model.ContainerRef) (subject, error) {
	self, readErr := p.identity()
	uid := cmp.Or(self.podUID, p.getenv(podUIDVariable))
	who, ownUID := flags, ""
	who.Container = cmp.Or(flags.Container, self.container, p.getenv(containerVariable))
	ownPod := flags.Pod == ""
	if ownPod {
		who.UID = uid
	} else if hostname, _ := p.hostname(); hostname == flags.Pod { // without one, the pod counts as another
		ownPod, ownUID = true, uid
	}
	inPod := ownPod || uid != "" || p.getenv("KUBERNETES_SERVICE_HOST") != ""

	switch {
	case who.UID == "" && who.Pod == "":
		cause := cmp.Or(readErr, errors.New("/proc/self/mountinfo shows no mount from the kubelet"))
		return subject{}, fmt.Errorf("cannot tell which pod this is (%w); pass --namespace, --pod and --container", cause)
	case who.Container == "" && inPod:
		// Asking about the whole pod would let a sibling's fault kill this container.
		return subject{}, errors.New("cannot tell which container this is (/proc/self/mountinfo shows no termination log that is clearly its own); " +
			"pass --container")
	case ownPod && who.Container == self.container:
		return subject{who: who, own: true, terminationLog: self.terminationLog, ownUID: ownUID}, nil
	default:
		return subject{who: who, ownUID: ownUID}, nil
	}
}

// ask puts a query about the subject to the agent. By name, the agent answers only
// an address that it knows to be the pod's, so a pod that gets nothing tries its
// UID. That cannot come first: a static pod may be known by its mirror's.
func (s subject) ask(ctx context.Context, agent string, query model.Query) (model.Verdict, error) {
	verdict, err := ask(ctx, agent, query)
	if err != nil || verdict.Outcome != model.Unknown || s.ownUID == "" {
		return verdict, err
	}
	query.Who.UID = s.ownUID
	return ask(ctx, agent, query)
}

// age returns the subject's age, if it can be known from here.
func (p program) age(s subject, opts options) (model.Optional[time.Duration], error) {
	if opts.age.Known || !s.own {
		return opts.age, nil
	}
	age, err := procFS(p.procDir).containerAge()
	if err != nil {
		return model.Optional[time.Duration]{}, fmt.Errorf("cannot tell when this container started (%w), "+
			"so the agent must go by the pod's status; set failureThreshold to 2 or more", err)
	}
	return model.Some(age), nil
}

// leaveReason puts reason where `kubectl describe` shows it after the restart,
// unless the application has written its own message.
func (s subject) leaveReason(reason string) error {
	if !s.own {
		return nil
	}
	log, err := os.OpenFile(s.terminationLog, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	info, err := log.Stat()
	if err == nil && info.Size() == 0 {
		_, err = log.WriteString(reason + "\n")
	}
	return errors.Join(err, log.Close())
}
