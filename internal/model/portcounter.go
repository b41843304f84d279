package model

import (
	"math"
	"time"
)

// A PortCounter is one of a port's error counters, and how fast it may rise on a sound link.
type PortCounter struct {
	Name string // of its file
	// More than Limit errors Within that time are a problem.
	Limit  uint64
	Within time.Duration
	// IsRemote marks what a peer that died, a crowded switch or the application itself can cause too.
	IsRemote bool
	// Highest is where it stops counting, if it is narrow. The widths are those of Linux's drivers/infiniband/core/sysfs.c.
	Highest uint64
}

// LinkDowned counts the times that a link was lost, also between two polls. It has no limit of its own.
const LinkDowned = "link_downed"

// PortCounters lists the counters that are read. The limits for InfiniBand and RoCE are those of NVIDIA's NVSentinel.
// None is published for EFA's.
var PortCounters = []PortCounter{
	{Name: LinkDowned, Highest: math.MaxUint8},
	{Name: "local_link_integrity_errors", Within: time.Minute, Highest: 15},
	{Name: "excessive_buffer_overrun_errors", Within: time.Minute, Highest: 15},
	{Name: "symbol_error", Limit: 120, Within: time.Hour, Highest: math.MaxUint16},
	{Name: "port_rcv_errors", Limit: 600, Within: time.Minute, Highest: math.MaxUint16},
	{Name: "link_error_recovery", Limit: 5, Within: time.Minute, Highest: math.MaxUint8},

	{Name: "port_xmit_discards", Limit: 6000, Within: time.Minute, IsRemote: true},
	{Name: "local_ack_timeout_err", Limit: 60, Within: time.Minute, IsRemote: true},
	{Name: "roce_slow_restart", Limit: 600, Within: time.Minute, IsRemote: true},
	{Name: "rnr_nak_retry_err", Limit: 60, Within: time.Minute, IsRemote: true},

	{Name: "rx_drops", Limit: 600, Within: time.Minute, IsRemote: true},
	{Name: "retrans_timeout_events", Limit: 600, Within: time.Minute, IsRemote: true},
	{Name: "rdma_read_wr_err", Within: time.Minute, IsRemote: true},
	{Name: "rdma_write_wr_err", Within: time.Minute, IsRemote: true},
	{Name: "unresponsive_remote_events", Within: time.Minute, IsRemote: true},
	{Name: "impaired_remote_conn_events", Within: time.Minute, IsRemote: true},
}
