package journal

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"syscall"
	"testing"

	"go.etcd.io/bbolt"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A sample is a sound file, with branch, overflow and free pages, and what it
// held after each of its last two commits.
type sample struct {
	data           []byte
	last, previous Contents
}

func newSample(t *testing.T) (s sample) {
	t.Helper()
	j, _ := start(t, newDisk(t))
	must(t, j.SetReports(map[string]record.Report{"event": {Count: 3}}, nil))
	must(t, j.Commit(changes(series(1, 12, appFault)...)))
	j, s.previous = restart(t, j)
	must(t, j.Commit(changes(gpuFailure(5), appFault(13))))
	j, s.last = restart(t, j)
	last, err := j.disk.header()
	must(t, err)
	s.data = readFile(t, j.disk.path)[:last.pages*pageSize]
	return s
}

func diskWith(t *testing.T, data []byte) disk {
	t.Helper()
	d := newDisk(t)
	must(t, os.WriteFile(d.path, data, 0o600))
	return d
}

// survives opens a spoiled copy of the sample, and reports whether it was kept.
func (s sample) survives(t *testing.T, what string, data []byte) (kept bool) {
	t.Helper()
	d := diskWith(t, data)
	defer os.RemoveAll(filepath.Dir(d.path))
	j, contents := open(d)
	defer j.Close()
	aside, err := filepath.Glob(d.path + ".*-1")
	must(t, err)
	if len(aside) > 0 {
		if contents.State != nil || !contents.Lost || contents.Incidents != nil || !bytes.Equal(readFile(t, aside[0]), data) {
			t.Fatalf("%s: the file was set aside, yet used or changed", what)
		}
		wantStatus(t, j, true, aside[0])
		return false
	}
	if !reflect.DeepEqual(contents, s.last) && !reflect.DeepEqual(contents, s.previous) {
		t.Fatalf("%s: the file opened with contents that were never committed", what)
	}
	must(t, j.Commit(changes(gpuFailure(2), appFault(14))))
	if _, err := verify(j.store.file); err != nil {
		t.Fatalf("%s: the file was accepted, and a commit spoiled it: %v", what, err)
	}
	return true
}

func TestFlippedBitNeverYieldsWrongContents(t *testing.T) {
	s := newSample(t)
	random := rand.New(rand.NewPCG(3, 4))
	outcomes := map[bool]int{}
	for round := range 400 {
		// Most flips go to the start of a page, where its structure is.
		at := random.IntN(len(s.data)/pageSize)*pageSize + random.IntN([]int{16, 64, 256, pageSize}[round%4])
		data, bit := slices.Clone(s.data), byte(1)<<random.IntN(8)
		data[at] ^= bit
		outcomes[s.survives(t, fmt.Sprintf("bit %#x of byte %d", bit, at), data)]++
	}
	if outcomes[true] == 0 || outcomes[false] == 0 {
		t.Fatalf("kept or not: %v; want some of each", outcomes)
	}
}

func TestTruncatedFileIsSetAside(t *testing.T) {
	s := newSample(t)
	sizes := []int{0, 1, 20, 80, pageSize, pageSize + 80, 2 * pageSize, len(s.data) - 1}
	for size := 3000; size < len(s.data)/2; size += 1777 {
		sizes = append(sizes, size)
	}
	for _, size := range sizes {
		if s.survives(t, fmt.Sprint("cut to ", size), s.data[:size]) {
			t.Errorf("a file cut to %d of %d bytes was kept", size, len(s.data))
		}
	}
}

func TestPageThatPointsAtItselfIsSetAside(t *testing.T) {
	s := newSample(t)
	for p := range slices.Chunk(s.data, pageSize) {
		if page(p).kind() == branchPage {
			native.PutUint64(p[pageHeaderSize+8:], page(p).id())
		}
	}
	if s.survives(t, "a cycle", s.data) {
		t.Fatal("the file was kept")
	}
}

// bbolt's Check passes the first three, although a later write would corrupt the file.
// The last is found only by that Check.
func TestDamageThatChangesNoRecordIsFound(t *testing.T) {
	for name, damage := range map[string]func(p page){
		"a branch key below its child's": func(p page) {
			if e, ok := p.element(0); ok && p.kind() == branchPage {
				e.key[len(e.key)-1] = 0
			}
		},
		"a page number in an inline bucket": func(p page) {
			for index := 0; p.kind() == leafPage && index < p.count(); index++ {
				if e, _ := p.element(index); string(e.key) == string(reportsBucket) {
					native.PutUint64(e.value[bucketHeaderSize:], 3)
				}
			}
		},
		"a header listed as free": func(p page) {
			if p.kind() == freelistPage {
				native.PutUint64(p[pageHeaderSize+8*p.count():], 0)
				native.PutUint16(p[10:], uint16(p.count()+1))
			}
		},
		"a page that is neither used nor free": func(p page) {
			if p.kind() == freelistPage && p.count() > 0 {
				native.PutUint16(p[10:], uint16(p.count()-1))
			}
		},
	} {
		s := newSample(t)
		for p := range slices.Chunk(s.data, pageSize) {
			damage(p)
		}
		if s.survives(t, name, s.data) {
			t.Errorf("a file with %s was kept", name)
		}
	}
}

func TestTornLastCommitLeavesThePreviousOne(t *testing.T) {
	for _, tornFrom := range []int{0, 40} {
		s := newSample(t)
		last, err := lastCommit(s.data[:2*pageSize])
		must(t, err)
		clear(s.data[last.number%2*pageSize:][tornFrom:pageSize])
		_, contents := start(t, diskWith(t, s.data))
		wantEqual(t, contents, s.previous)
	}
}

// edited returns a database after a change made behind the journal's back.
func edited(t *testing.T, data []byte, change func(*bbolt.Tx) error) []byte {
	t.Helper()
	path := diskWith(t, data).path
	db, err := bbolt.Open(path, 0o600, nil)
	must(t, err)
	must(t, db.Update(change))
	must(t, db.Close())
	return readFile(t, path)
}

func TestUnusableFileIsRenamedAndReported(t *testing.T) {
	sound := newSample(t).data
	for _, test := range []struct {
		name, label, says string
		data              []byte
	}{
		{"text", "not-a-journal", "is not a gpuwitness journal", []byte("my notes\n")},
		{"another database", "not-a-journal", "is not a gpuwitness journal", edited(t, nil, func(tx *bbolt.Tx) error {
			_, err := tx.CreateBucket([]byte("meta"))
			return err
		})},
		{"half a file", "truncated", "is cut short", sound[:len(sound)/2]},
		{"changed value", "damaged", "fails its checksum", bytes.ReplaceAll(sound, []byte("incident-7"), []byte("incident-8"))},
		{"missing value", "damaged", "records are missing", edited(t, sound, func(tx *bbolt.Tx) error {
			return incidentsBucket.of(tx).Delete(serialKey(3))
		})},
		{"newer format", "newer", "has format 99", edited(t, sound, func(tx *bbolt.Tx) error {
			if _, err := incidentsBucket.of(tx).CreateBucket([]byte("unheard of")); err != nil {
				return err
			}
			return putMeta(tx, formatKey, []byte("99"))
		})},
	} {
		t.Run(test.name, func(t *testing.T) {
			d := diskWith(t, test.data)
			earlier, renamed := d.path+"."+test.label+"-1", d.path+"."+test.label+"-2"
			must(t, os.WriteFile(earlier, []byte("earlier"), 0o600))
			j, _ := start(t, d)
			must(t, j.Commit(changes(appFault(1))))
			wantStatus(t, j, true, test.says, renamed)
			if !bytes.Equal(readFile(t, renamed), test.data) || string(readFile(t, earlier)) != "earlier" {
				t.Fatal("a file that was set aside has changed")
			}
			_, contents := restart(t, j)
			wantEqual(t, contents.Incidents, []record.Incident{appFault(1)})
		})
	}
}

func TestPipeInTheJournalsPlaceIsSetAside(t *testing.T) {
	d := newDisk(t)
	must(t, syscall.Mkfifo(d.path, 0o600))
	j, _ := start(t, d)
	wantStatus(t, j, true, d.path+".not-a-journal-1")
}

func TestCrashDuringCreationLeavesNoTrace(t *testing.T) {
	d := newDisk(t)
	must(t, os.WriteFile(d.path+".new", []byte("half a page"), 0o600))
	j, _ := start(t, d)
	wantStatus(t, j, true)
	files, err := filepath.Glob(d.path + "*")
	must(t, err)
	wantEqual(t, files, []string{d.path})
}

func TestFileThatCannotBeRenamedIsLeftAlone(t *testing.T) {
	d := diskWith(t, []byte("my notes\n"))
	d.rename = func(string, string) error { return syscall.EACCES }
	j, _ := start(t, d)
	if j.Commit(changes(appFault(1))) == nil {
		t.Fatal("Commit succeeded")
	}
	wantStatus(t, j, false, "is not a gpuwitness journal, and cannot be renamed", "working from memory")
	wantEqual(t, string(readFile(t, d.path)), "my notes\n")

	j.disk.rename = os.Rename
	must(t, j.Commit(changes()))
	_, contents := restart(t, j)
	wantEqual(t, contents.Incidents, []record.Incident{appFault(1)})
}

func TestDamageWhileRunningStartsANewFile(t *testing.T) {
	spoilers := map[string]func(*os.File) error{
		"emptied":   func(file *os.File) error { return file.Truncate(0) },
		"cut short": func(file *os.File) error { return file.Truncate(2 * pageSize) },
		"overwritten": func(file *os.File) error {
			_, err := file.WriteAt(bytes.Repeat([]byte{0xA5}, 100*pageSize), 2*pageSize)
			return err
		},
	}
	for name, spoil := range spoilers {
		for _, metBy := range []string{"reader", "writer"} {
			t.Run(name+"/"+metBy, func(t *testing.T) {
				j, _ := start(t, diskWith(t, newSample(t).data))
				must(t, spoil(j.store.file))
				if metBy == "reader" {
					var failure error
					for _, failure = range j.Incidents(math.MaxUint64) {
						wantStatus(t, j, true, "damaged-1")
					}
					wantEqual(t, isRejection(failure), true)
				}
				must(t, j.Commit(changes(appFault(14))))
				wantStatus(t, j, true, j.disk.path+".damaged-1")
				_, contents := restart(t, j)
				wantEqual(t, contents.Incidents, []record.Incident{appFault(14)})
			})
		}
	}
}
