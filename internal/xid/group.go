package xid

import (
	"fmt"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// GroupKey returns all of a fault's text that a verdict can depend on, so that the
// lines of a storm can be counted together. Most of an Xid's detail, such as an
// address or a channel's number, is only for people.
//
// isOrdered marks a fault whose meaning depends on its place among the others.
func (*Parser) GroupKey(fault model.Fault) (key string, isOrdered bool) {
	switch {
	case fault.Kind != model.Xid, NeedsLine(fault.Signal), fault.Code == ContextSwitchTimeout:
		return fault.Line, true
	case fault.Code == ContainedECC:
		return fault.Line, false
	}
	cause, hasCause := CausedBy(fault)
	return fmt.Sprint(NamesChannel(fault), MayBeContained(fault), hasCause, cause), false
}
