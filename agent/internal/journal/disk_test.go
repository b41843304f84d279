package journal

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// refusing makes a disk fail with errno to open files, for writing or at all,
// until it is mended.
func refusing(d disk, errno syscall.Errno, canRead bool) (broken disk, mend func()) {
	mended := false
	d.openFile = func(path string, flag int, mode os.FileMode) (*os.File, error) {
		if mended || canRead && flag == os.O_RDONLY {
			return os.OpenFile(path, flag, mode)
		}
		return nil, &os.PathError{Op: "open", Path: path, Err: errno}
	}
	return d, func() { mended = true }
}

func mustFail(t *testing.T, err error) {
	t.Helper()
	if err == nil {
		t.Fatal("the write succeeded")
	}
}

func TestReadOnlyJournalIsReadAndLaterContinued(t *testing.T) {
	s := newSample(t)
	d, mend := refusing(diskWith(t, s.data), syscall.EROFS, true)
	j, contents := start(t, d)
	wantEqual(t, contents, s.last)
	wantStatus(t, j, false, "read-only file system", "working from memory", "read-write")
	mustFail(t, j.Commit(changes(appFault(14))))
	wantEqual(t, allSerials(t, j), countdown(14, 1))

	mend()
	must(t, j.Commit(changes(appFault(15))))
	wantStatus(t, j, true)
	j, _ = restart(t, j)
	wantEqual(t, allSerials(t, j), countdown(15, 1))
}

func TestJournalIsCreatedOnceThereIsSpace(t *testing.T) {
	d, mend := refusing(newDisk(t), syscall.ENOSPC, true)
	j, _ := start(t, d)
	wantStatus(t, j, false, "no space left on device", "free space on the disk that holds "+filepath.Dir(d.path))
	_, detail := j.Status()
	mustFail(t, j.Commit(changes(series(1, 70, appFault)...)))
	mustFail(t, j.SetReports(map[string]record.Report{"a": {}, "b": {}}, nil))
	mustFail(t, j.SetReports(nil, []string{"b"}))
	wantStatus(t, j, false, detail)
	wantEqual(t, allSerials(t, j), countdown(70, 1))

	mend()
	_, contents := restart(t, j) // Close has the last try
	wantEqual(t, contents, Contents{State: new(stateAt(noon)), Incidents: series(1, 70, appFault), Reports: map[string]record.Report{"a": {}}})
}

func TestWhatWaitsInMemoryIsBoundedAndLosesNoiseFirst(t *testing.T) {
	d, mend := refusing(newDisk(t), syscall.ENOSPC, true)
	j, _ := start(t, d)
	mustFail(t, j.Commit(changes(gpuFailure(1))))
	mustFail(t, j.Commit(changes(series(2, 500, appFault)...)))
	kept := allSerials(t, j)
	if len(kept) < 50 || len(kept) > 100 {
		t.Fatalf("128 KiB holds %d incidents of 1.5 KB", len(kept))
	}
	wantEqual(t, kept, append(countdown(500, uint64(502-len(kept))), 1))

	wantStatus(t, j, false, "no space left", "some were dropped")

	reports := map[string]record.Report{}
	for n := range maxWaitingReports + 5 {
		reports[fmt.Sprint(n)] = record.Report{}
	}
	mustFail(t, j.SetReports(reports, nil))
	wantEqual(t, len(j.backlog.reports), maxWaitingReports)

	mend()
	must(t, j.Commit(changes()))
	wantStatus(t, j, true, "some were dropped")
}

func TestJournalThatOpensLateIsNotMixedWithNewSerials(t *testing.T) {
	s := newSample(t)
	d, mend := refusing(diskWith(t, s.data), syscall.EACCES, false)
	j, contents := start(t, d)
	wantEqual(t, contents.State, nil)
	wantEqual(t, contents.Lost, true)
	mustFail(t, j.Commit(changes(gpuFailure(1))))

	mend()
	must(t, j.Commit(changes()))
	wantStatus(t, j, true, d.path+".superseded-1")
	wantEqual(t, allSerials(t, j), []uint64{1})
	if !bytes.Equal(readFile(t, d.path+".superseded-1"), s.data) {
		t.Fatal("the old journal has changed")
	}
}

func TestLockedJournalIsNeitherAwaitedNorTouched(t *testing.T) {
	first, _ := start(t, newDisk(t))
	must(t, first.Commit(changes(appFault(1))))
	second, _ := start(t, first.disk)
	mustFail(t, second.Commit(changes(gpuFailure(1))))
	wantStatus(t, second, false, "another process has locked it")
	_, contents := restart(t, first)
	wantEqual(t, contents.Incidents, []record.Incident{appFault(1)})
}

func TestDeletedJournalIsStartedAgain(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(changes(appFault(1))))
	must(t, os.Remove(j.disk.path))
	must(t, j.Commit(changes(appFault(2))))
	_, contents := restart(t, j)
	wantEqual(t, contents.Incidents, []record.Incident{appFault(2)})
}

// childDir is set in a process that runs one test's other half.
const childDir = "JOURNAL_TEST_CHILD_DIR"

func child(t *testing.T, dir string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childDir+"="+dir)
	return cmd
}

// The kernel's limit on a file's size stands in for a full disk. It holds for a
// whole process, so the test runs in one of its own.
func TestDiskThatFillsAndEmptiesLosesNothing(t *testing.T) {
	dir := os.Getenv(childDir)
	if dir == "" {
		dir = t.TempDir()
		if output, err := child(t, dir).CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		j, contents := Open(dir)
		defer j.Close()
		wantEqual(t, contents.Incidents, series(1, 202, appFault))
		return
	}
	var original syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &original))
	allow := func(size uint64) {
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: size, Max: original.Max}))
	}
	allow(pageSize)
	j, _ := Open(dir)
	wantStatus(t, j, false, "file too large", "working from memory")
	_, detail := j.Status()

	allow(200 << 10)
	must(t, j.Commit(changes(appFault(1))))
	mustFail(t, j.Commit(changes(series(2, 200, appFault)...)))
	mustFail(t, j.Commit(changes(appFault(201))))
	wantStatus(t, j, false, detail)

	allow(original.Cur)
	must(t, j.Commit(changes(appFault(202))))
	wantStatus(t, j, true)
}

func TestKillKeepsStateAndIncidentsInStep(t *testing.T) {
	if dir := os.Getenv(childDir); dir != "" {
		commitUntilKilled(t, dir)
	}
	dir := t.TempDir()
	for round := range 8 {
		cmd := child(t, dir)
		output, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		var promised uint64
		for lines := bufio.NewReader(output); round >= 0; round-- {
			_, err := fmt.Fscanln(lines, &promised)
			must(t, err)
		}
		must(t, cmd.Process.Kill())
		_ = cmd.Wait() // killed

		j, contents := Open(dir)
		wantStatus(t, j, true)
		var stored uint64
		if contents.State != nil {
			stored = contents.State.LastIncident
		}
		if stored < promised {
			t.Fatalf("commit %d returned, but the journal ends at %d", promised, stored)
		}
		wantEqual(t, allSerials(t, j), countdown(stored, 1))
		must(t, j.Close())
	}
}

// commitUntilKilled prints 0, then the serial number of each commit that returns.
func commitUntilKilled(t *testing.T, dir string) {
	t.Helper()
	fmt.Println(0)
	j, contents := Open(dir)
	next := changes()
	if contents.State != nil {
		next.State = *contents.State
	}
	for {
		next.State.LastIncident++
		next.Incidents = []record.Incident{appFault(next.State.LastIncident)}
		must(t, j.Commit(next))
		fmt.Println(next.State.LastIncident)
	}
}
