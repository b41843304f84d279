package xid

import (
	"bytes"
	"strconv"
	"strings"
	"unsafe"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// IsFromDriver reports whether Parse could find anything in a message.
func IsFromDriver(message []byte) bool {
	return bytes.HasPrefix(message, []byte(GPUPrefix)) || bytes.HasPrefix(message, []byte(SwitchPrefix))
}

// AppendGist appends all of a message that a verdict can depend on, so that a
// reader can count the lines of a storm without parsing each. Most of an Xid's
// detail, such as an address or a channel's number, is only for people.
//
// isOrdered marks a message whose meaning depends on its place among the others.
func AppendGist(gist, message []byte) (_ []byte, isOrdered bool) {
	// A copy of each line would be a storm's only garbage. Nothing keeps this view.
	line := trimEnd(unsafe.String(unsafe.SliceData(message), len(message)))
	_, text, _ := strings.Cut(line, "): ")
	code, text, isNumber := cutNumber(text)
	if !strings.HasPrefix(line, GPUPrefix+xidPrefix) || !isNumber || !strings.HasPrefix(text, ",") {
		return append(gist, line...), true
	}
	fault := model.Fault{Signal: model.Signal{Kind: model.Xid, Code: int(code)}}
	if isOrdered = NeedsLine(fault.Signal) || fault.Code == ContextSwitchTimeout; isOrdered || fault.Code == ContainedECC {
		return append(gist, line...), isOrdered
	}
	_, _, fault.Detail = cutProcess(trimSeparator(text))
	gist = append(gist, line[:len(line)-len(fault.Detail)]...)
	gist = strconv.AppendBool(append(gist, '\n'), NamesChannel(fault))
	gist = strconv.AppendBool(gist, MayBeContained(fault))
	if cause, ok := CausedBy(fault); ok {
		gist = strconv.AppendInt(gist, int64(cause), 10)
	}
	return gist, false
}
