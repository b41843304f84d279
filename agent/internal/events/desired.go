package events

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A desiredEvent is an Event that ought to exist.
type desiredEvent struct {
	// subject is what it is about, and stays the same while its message and count change.
	subject string
	// formerSubject is what the subject was while less was known. An Event begun under it goes on.
	formerSubject string
	on            target
	reason        string
	message       string
	count         int
	first, last   time.Time
	// renew marks what is still true, and so is written again before it expires.
	renew bool
	// These are for its annotation. On a pod or a workload, hit is the incident's container there.
	change   *api.GPUChange
	incident *model.Incident
	hit      *model.Involvement
}

// A target is the object that an Event goes on. The empty target is the node.
type target struct {
	apiVersion, kind, namespace, name, uid string
}

func podTarget(ref model.ContainerRef) target {
	return target{"v1", "Pod", ref.Namespace, ref.Pod, ref.UID}
}

// key names the Event, here and in the journal.
func (e desiredEvent) key() string { return hash(e.subject + "\n" + e.reason + "\n" + e.on.uid) }

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

func (e desiredEvent) eventType() string {
	switch e.reason {
	case api.ReasonRecovered, api.ReasonPluginRecovered, api.ReasonDrill, api.ReasonUntainted:
		return corev1.EventTypeNormal
	default:
		return corev1.EventTypeWarning
	}
}
