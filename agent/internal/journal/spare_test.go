package journal

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// stateAfter returns the state of a node with a failed GPU and a hit run, once it
// has had so many incidents.
func stateAfter(incidents uint64) *record.State {
	state := format1().State
	state.LastIncident, state.Log.Sequence, state.GPUs[0].Xids[48] = incidents, 100+incidents, int(incidents)
	return state
}

func commitUpTo(t *testing.T, j *Journal, first, last uint64) {
	t.Helper()
	for serial := first; serial <= last; serial++ {
		must(t, j.Commit(record.Changes{State: *stateAfter(serial), Incidents: []record.Incident{gpuFailure(serial)}}))
	}
}

// usedDisk returns the place of a closed journal that ends with stateAfter(5).
func usedDisk(t *testing.T) disk {
	t.Helper()
	j, _ := start(t, newDisk(t))
	commitUpTo(t, j, 1, 5)
	must(t, j.Close())
	return j.disk
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	must(t, os.WriteFile(path, data, 0o600))
}

// spoilRecords leaves a journal's header sound.
func spoilRecords(t *testing.T, d disk) {
	t.Helper()
	data := readFile(t, d.path)
	clear(data[2*pageSize:])
	writeFile(t, d.path, data)
}

// wantState opens a journal and leaves it without a write, as a crash would.
func wantState(t *testing.T, d disk, want *record.State, wantLost bool) {
	t.Helper()
	j, contents := open(d)
	must(t, j.closeStore())
	wantEqual(t, contents.State, want)
	wantEqual(t, contents.Lost, wantLost)
}

func TestStateSurvivesAnyDamageToTheJournal(t *testing.T) {
	used := usedDisk(t)
	header, err := used.header()
	must(t, err)
	sound, spare := readFile(t, used.path)[:header.pages*pageSize], readFile(t, used.path+spareSuffix)
	spoilers := []func(*rand.Rand, []byte) []byte{
		func(random *rand.Rand, data []byte) []byte { // one bit of the two headers
			data[random.IntN(2)*pageSize+random.IntN(80)] ^= 1 << random.IntN(8)
			return data
		},
		func(random *rand.Rand, data []byte) []byte {
			for range 1 << random.IntN(8) {
				data[random.IntN(len(data))] ^= 1 << random.IntN(8)
			}
			return data
		},
		func(random *rand.Rand, data []byte) []byte { return data[:random.IntN(len(data))>>random.IntN(20)] },
		func(random *rand.Rand, data []byte) []byte {
			clear(data[random.IntN(len(data)/pageSize)*pageSize:][:pageSize])
			return data
		},
		func(random *rand.Rand, data []byte) []byte {
			clear(data[random.IntN(2)*random.IntN(len(data)):])
			return data
		},
	}
	for seed := range 200 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			d := diskWith(t, spoilers[seed%len(spoilers)](rand.New(rand.NewPCG(uint64(seed), 0)), slices.Clone(sound)))
			writeFile(t, d.path+spareSuffix, spare)
			wantState(t, d, stateAfter(5), false)
			wantState(t, d, stateAfter(5), false) // after a crash before the first commit
		})
	}
}

func TestRecoveredJournalGoesOnAndCanRecoverAgain(t *testing.T) {
	d := usedDisk(t)
	for last := uint64(5); last < 8; last++ {
		spoilRecords(t, d)
		j, contents := start(t, d)
		wantEqual(t, contents, Contents{State: stateAfter(last), Reports: map[string]record.Report{}})
		commitUpTo(t, j, last+1, last+1)
		for count := range 3 { // these move the journal on, and so must the spare
			must(t, j.SetReports(map[string]record.Report{"a": {Count: count}}, nil))
		}
		j, _ = restart(t, j)
		wantEqual(t, allSerials(t, j), []uint64{last + 1})
		must(t, j.Close())
	}
}

func TestSpoiltSpareIsNeverBelieved(t *testing.T) {
	used := usedDisk(t)
	sound, spare := readFile(t, used.path), readFile(t, used.path+spareSuffix)
	random := rand.New(rand.NewPCG(5, 6))
	for round := range 40 {
		spoilt := slices.Clone(spare)
		if spoilt[random.IntN(len(spoilt))] ^= 1 << random.IntN(8); round%4 == 0 {
			spoilt = spare[:random.IntN(len(spare))>>random.IntN(16)]
		}
		d := diskWith(t, sound)
		writeFile(t, d.path+spareSuffix, spoilt)
		wantState(t, d, stateAfter(5), false)
		spoilRecords(t, d)
		wantState(t, d, nil, true)
	}
}

func TestSpareOfALaterFormatIsNotRead(t *testing.T) {
	d := diskWith(t, []byte("unreadable"))
	writeFile(t, d.path+spareSuffix, spareBucket.frame(nil, []byte(`{"format":99,"state":{"bootID":"a"}}`)))
	wantState(t, d, nil, true)
}

func TestLossIsToldUntilThereIsANewState(t *testing.T) {
	d := usedDisk(t)
	must(t, os.Remove(d.path+spareSuffix))
	spoilRecords(t, d)
	wantState(t, d, nil, true)
	wantState(t, d, nil, true)

	j, _ := start(t, d)
	must(t, j.SetReports(map[string]record.Report{"a": {}}, nil))
	j, contents := restart(t, j)
	wantEqual(t, contents.Lost, true)
	commitUpTo(t, j, 1, 1)
	must(t, j.Close())
	wantState(t, d, stateAfter(1), false)

	must(t, os.Remove(d.path))
	wantState(t, d, nil, false)
}

// A disk that fails from some step on leaves what a crash at that step would.
func TestCrashAtAnyStepOfRecoveryForgetsNothing(t *testing.T) {
	for _, hasSpare := range []bool{true, false} {
		for steps, finished := 0, false; !finished; steps++ {
			d, want := usedDisk(t), stateAfter(5)
			spoilRecords(t, d)
			if !hasSpare {
				want = nil
				must(t, os.Remove(d.path+spareSuffix))
			}
			crashing, left := d, steps
			crashing.rename = func(from, to string) error {
				if left--; left < 0 {
					return syscall.EIO
				}
				return os.Rename(from, to)
			}
			crashing.openFile = func(path string, flag int, mode os.FileMode) (*os.File, error) {
				if flag&os.O_CREATE != 0 {
					left--
				}
				if left < 0 {
					return nil, syscall.EIO
				}
				return os.OpenFile(path, flag, mode)
			}
			wantState(t, crashing, want, !hasSpare)
			wantState(t, d, want, !hasSpare)
			finished = left >= 0
		}
	}
}

func TestDamageThatAReaderMeetsCostsNoState(t *testing.T) {
	j, _ := start(t, usedDisk(t))
	must(t, j.store.file.Truncate(2*pageSize))
	for _, err := range j.Incidents(math.MaxUint64) {
		wantEqual(t, isRejection(err), true)
	}
	must(t, j.Close())
	wantState(t, j.disk, stateAfter(5), false)
}

func TestDeletingTheJournalStartsAfresh(t *testing.T) {
	d := usedDisk(t)
	must(t, os.Remove(d.path))
	wantState(t, d, nil, false)
	writeFile(t, d.path, nil) // nor does damage to the new one bring the old state back
	wantState(t, d, nil, true)
}

func TestSpareThatAnOlderReleaseLeftBehindIsNotUsed(t *testing.T) {
	d := usedDisk(t)
	stale := readFile(t, d.path+spareSuffix)
	j, _ := start(t, d)
	commitUpTo(t, j, 6, 7)
	must(t, j.Close())
	writeFile(t, d.path+spareSuffix, stale)

	wantState(t, d, stateAfter(7), false)
	spoilRecords(t, d)
	wantState(t, d, nil, true)
	wantState(t, d, nil, true)
}

func TestJournalPutBackFromACopyOutranksTheSpare(t *testing.T) {
	d := usedDisk(t)
	copied := readFile(t, d.path)
	j, _ := start(t, d)
	commitUpTo(t, j, 6, 6)
	must(t, j.Close())
	writeFile(t, d.path, copied)
	wantState(t, d, stateAfter(5), false)
}

func TestDiskWithNoRoomForTheSpareKeepsNoOldOne(t *testing.T) {
	d := usedDisk(t)
	cramped := d
	cramped.openFile = func(path string, flag int, mode os.FileMode) (*os.File, error) {
		if strings.Contains(filepath.Base(path), spareSuffix) {
			return nil, syscall.ENOSPC
		}
		return os.OpenFile(path, flag, mode)
	}
	j, _ := start(t, cramped)
	commitUpTo(t, j, 6, 6)
	wantStatus(t, j, true)
	must(t, j.Close())

	wantState(t, d, stateAfter(6), false)
	writeFile(t, d.path, nil)
	wantState(t, d, nil, true)
}

func TestSpareIsReadFromAReadOnlyDisk(t *testing.T) {
	d, _ := refusing(usedDisk(t), syscall.EROFS, true)
	d.rename = func(string, string) error { return syscall.EROFS }
	spoilRecords(t, d)
	j, contents := start(t, d)
	wantEqual(t, contents.State, stateAfter(5))
	wantStatus(t, j, false, "cannot be renamed", "read-only file system")
}
