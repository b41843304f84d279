package journal

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

type status struct {
	works  bool
	detail string
}

// Status says whether the journal is being written. The detail is one line with
// the cause and the cure if it is not, or if a file was ever set aside or an
// incident dropped before its time, and is otherwise empty.
// Status never waits for the disk.
func (j *Journal) Status() (works bool, detail string) {
	status := j.status.Load()
	return status.works, status.detail
}

// publish makes the outcome of an attempt to write the status.
func (j *Journal) publish(err error) {
	var parts []string
	if err != nil {
		parts = append(parts, j.describeFailure(err))
	}
	if j.setAside != "" {
		parts = append(parts, j.setAside)
	}
	if j.droppedForRoom {
		parts = append(parts, fmt.Sprintf("the journal has reached its limit of %d MiB, so incidents were dropped before their %d days were up, "+
			"first those that left their GPU healthy: stop the workloads that keep faulting", j.disk.limit>>20, keepFor/(24*time.Hour)))
	}
	if j.droppedFromMemory {
		parts = append(parts, "more incidents came while the journal could not be written than can wait in memory, so some were dropped, "+
			"first those that left their GPU healthy: look for them in the agent's log")
	}
	j.status.Store(&status{works: err == nil, detail: plain.Line(strings.Join(parts, "; also, "))})
}

func (j *Journal) describeFailure(err error) string {
	cause, cure := explain(err, filepath.Dir(j.disk.path))
	trouble := "cannot be written"
	if j.rejected != nil {
		trouble = j.rejected.reason + ", and cannot be renamed"
	}
	return fmt.Sprintf("%s %s (%s), so the agent is working from memory, and will forget new incidents and verdicts at its next restart: %s",
		j.disk.path, trouble, cause, cure)
}

// explain leaves out which call failed, since that varies from one attempt to
// the next and each new wording would be a new Event.
func explain(err error, dir string) (cause, cure string) {
	for _, known := range []struct {
		cause error
		cure  string
	}{
		{syscall.ENOSPC, "free space on the disk that holds %s"},
		{syscall.EDQUOT, "raise the disk quota for %s"},
		{syscall.EFBIG, "raise the agent's file size limit, so that it can write 64 MiB in %s"},
		{syscall.EROFS, "mount %s read-write, or change --state-dir"},
		{syscall.EACCES, "let the agent write to %s, or change --state-dir"},
		{syscall.EPERM, "let the agent write to %s, or change --state-dir"},
		{errLocked, "stop the other program that is using %s"},
		{bolterrors.ErrMaxSizeReached, "if this lasts, move the journal out of %s"},
	} {
		// bbolt keeps only the text of some errors.
		if strings.HasSuffix(err.Error(), known.cause.Error()) {
			return known.cause.Error(), fmt.Sprintf(known.cure, dir)
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return err.Error(), fmt.Sprintf("check %s and its disk, or change --state-dir", dir)
}

// A rejection is the error of a file that trying again will not mend.
type rejection struct {
	label  string // goes into the file's new name
	reason string // completes "the journal …"
	cure   string
}

func (r *rejection) Error() string { return fileName + " " + r.reason }

func isRejection(err error) bool {
	_, ok := errors.AsType[*rejection](err)
	return ok
}

var (
	errTruncated  = &rejection{"truncated", "is cut short", "check the disk, then delete that file"}
	errForeign    = &rejection{"not-a-journal", "is not a gpuwitness journal", "delete that file if nothing else needs it"}
	errSuperseded = &rejection{"superseded", "could not be read when the agent started", "delete that file once it is not needed"}
)

func damaged(format string, args ...any) error {
	return &rejection{"damaged", "is damaged (" + plain.Cut(fmt.Sprintf(format, args...), 120) + ")", "check the disk, then delete that file"}
}

func newer(format int) error {
	return &rejection{
		"newer", fmt.Sprintf("has format %d, where this release reads format %d", format, currentFormat),
		"to use it again, stop the agent, rename it back and run the newer release",
	}
}
