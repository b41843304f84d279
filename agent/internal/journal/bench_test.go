package journal

import (
	"strings"
	"testing"
)

// fullJournal returns a journal at the real limit, and its newest serial number.
func fullJournal(b *testing.B) (*Journal, uint64) {
	b.Helper()
	const newest = 60_000
	d := newDisk(b)
	d.limit = maxFileBytes
	j, _ := start(b, d)
	flood(b, j, series(1, newest, appFault))
	return j, newest
}

func BenchmarkOpenFull(b *testing.B) {
	j, _ := fullJournal(b)
	kept := len(allSerials(b, j))
	for b.Loop() {
		j, _ = restart(b, j)
	}
	b.ReportMetric(float64(kept), "incidents")
	b.ReportMetric(float64(fileSize(b, j.disk.path))/(1<<20), "file-MiB")
}

func BenchmarkCommitEmpty(b *testing.B) {
	j, _ := start(b, newDisk(b))
	benchmarkCommit(b, j, func() uint64 { return 1 })
}

func BenchmarkCommitFull(b *testing.B) {
	j, serial := fullJournal(b)
	benchmarkCommit(b, j, func() uint64 { serial++; return serial })
}

// benchmarkCommit stores a state of 20 KiB and one incident at a time.
func benchmarkCommit(b *testing.B, j *Journal, serial func() uint64) {
	b.Helper()
	for b.Loop() {
		next := changes(appFault(serial()))
		next.State.DriverVersion = strings.Repeat("x", 20<<10)
		must(b, j.Commit(next))
	}
}
