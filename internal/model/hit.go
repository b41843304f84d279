package model

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
)

// HitFields is what a fault did to one container. It ends the messages that have no room
// for an annotation, a probe's and a pod condition's, so that no program need read their words.
type HitFields struct {
	Signal  Signal
	Role    Role
	Action  Action
	GPUUUID string
	// Container is set only in a message that is about the whole pod.
	Container string
}

// String gives "xid=31 role=culprit action=restart-application gpu_uuid=GPU-…".
func (h HitFields) String() string {
	text := "fault=" + string(h.Signal.Kind)
	if h.Signal.Kind == Xid || h.Signal.Kind == SXid {
		text = fmt.Sprintf("%s=%d", h.Signal.Kind, h.Signal.Code)
	}
	text += " role=" + h.Role.String() + " action=" + h.Action.String()
	if h.GPUUUID != "" {
		text += " gpu_uuid=" + h.GPUUUID
	}
	if h.Container != "" {
		text += " container=" + h.Container
	}
	return text
}

var hitFields = regexp.MustCompile(
	`\b(?:(s?xid)=(\d{1,9})|fault=([a-z-]+)) role=([a-z]+) action=([a-z-]+)(?: gpu_uuid=([\w-]+))?(?: container=([\w-]+))?`)

// ParseHitFields finds the fields in a message.
func ParseHitFields(message string) (HitFields, bool) {
	match := hitFields.FindStringSubmatch(message)
	if match == nil {
		return HitFields{}, false
	}
	code, _ := strconv.Atoi(match[2]) // zero for a fault that has none
	return HitFields{Signal{FaultKind(cmp.Or(match[1], match[3])), code}, ParseRole(match[4]), ParseAction(match[5]), match[6], match[7]}, true
}
