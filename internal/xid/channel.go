package xid

import (
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// channelLabels are the ways in which drivers introduce a channel's number.
var channelLabels = [...]string{"Ch ", "channel ", "Channel ", "ChID ", "ChId ", "Channel ID "}

// NamesChannel reports whether a fault's line gives a channel's number. Its pid is
// then that channel's owner. On other lines it is whoever was calling the driver:
// see krcReportXid_IMPL there.
func NamesChannel(fault model.Fault) bool {
	for _, label := range channelLabels {
		before, after, found := strings.Cut(fault.Detail, label)
		startsWord := before == "" || strings.HasSuffix(before, " ")
		if found && startsWord && after != "" && '0' <= after[0] && after[0] <= '9' {
			return true
		}
	}
	return false
}
