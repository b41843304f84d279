package journal

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

func lastSeen(ago time.Duration, incident record.Incident) record.Incident {
	incident.Last = noon.Add(-ago)
	return incident
}

func TestIncidentsAreKeptThirtyDaysFromTheirLastFault(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(record.Changes{State: stateAt(noon.Add(-29 * day)), Incidents: []record.Incident{
		lastSeen(-900*day, gpuFailure(1)), // from a clock that was ahead
		lastSeen(31*day, gpuFailure(2)),
		lastSeen(30*day+time.Second, appFault(3)),
		lastSeen(30*day, appFault(4)),
		lastSeen(31*day, gpuFailure(5)),
	}}))
	wantEqual(t, allSerials(t, j), countdown(5, 1))
	must(t, j.Commit(changes(lastSeen(29*day, gpuFailure(5)))))
	j, _ = restart(t, j)
	wantEqual(t, allSerials(t, j), []uint64{5, 4, 1})
}

func TestWrongClockDropsNothing(t *testing.T) {
	justStepped := stateAt(noon.Add(60 * day))
	justStepped.Steady = justStepped.Saved.Boot - time.Minute
	for name, state := range map[string]record.State{
		"just stepped": justStepped,
		"years ahead":  stateAt(noon.AddDate(20, 0, 0)),
		"back to 1970": stateAt(time.Unix(0, 0)),
	} {
		t.Run(name, func(t *testing.T) {
			j, _ := start(t, newDisk(t))
			must(t, j.Commit(changes(appFault(1), gpuFailure(2))))
			must(t, j.Commit(record.Changes{State: state}))
			wantEqual(t, allSerials(t, j), countdown(2, 1))
		})
	}
}

func TestOneCommitDropsABoundedNumber(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(changes(series(1, dropsPerCommit+10, appFault)...)))
	for _, left := range []int{10, 0} {
		must(t, j.Commit(record.Changes{State: stateAt(noon.Add(31 * day))}))
		wantEqual(t, len(allSerials(t, j)), left)
	}
}

// flood commits a series a few at a time, and holds the file to its limit.
func flood(tb testing.TB, j *Journal, incidents []record.Incident) {
	tb.Helper()
	for batch := range slices.Chunk(incidents, j.disk.limit>>15) {
		must(tb, j.Commit(changes(batch...)))
		if size := fileSize(tb, j.disk.path); size > j.disk.limit {
			tb.Fatalf("the file has %d bytes, over its limit of %d", size, j.disk.limit)
		}
	}
}

func TestFullJournalDropsNoiseFirst(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(changes(gpuFailure(1), appFault(2), appFault(3))))
	must(t, j.Commit(changes(gpuFailure(3)))) // no longer noise
	flood(t, j, series(4, 3000, appFault))
	j, _ = restart(t, j)
	kept := allSerials(t, j)
	if len(kept) < 400 || len(kept) > 1500 {
		t.Fatalf("2 MiB holds %d incidents of 1.5 KB", len(kept))
	}
	wantEqual(t, kept, append(countdown(3000, uint64(3003-len(kept))), 3, 1))
}

func TestJournalFullOfFailuresDropsTheOldestAndKeepsTheNewestNoise(t *testing.T) {
	j, _ := start(t, newDisk(t))
	flood(t, j, series(1, 2000, gpuFailure))
	oldest := slices.Min(allSerials(t, j))
	// A state that grows makes sure that this commit has to drop something.
	crowded := changes(appFault(2001))
	crowded.State.DriverVersion = strings.Repeat("x", 200<<10)
	must(t, j.Commit(crowded))
	kept := allSerials(t, j)
	if slices.Min(kept) <= oldest {
		t.Fatal("nothing was dropped")
	}
	wantEqual(t, kept, countdown(2001, slices.Min(kept)))
}

// Values of every size that come, grow and go are what would fragment the file,
// or lead bbolt to a shape that verify mistakes for damage.
func TestChurnNeverFailsACommitOrVerification(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	padding := func(most int) string { return strings.Repeat("x", random.IntN(most)) }
	j, _ := start(t, newDisk(t))
	var newest uint64
	for round := range 300 {
		next := record.Changes{State: stateAt(noon.Add(time.Duration(round) * 4 * time.Hour))}
		next.State.DriverVersion = padding(100 << 10)
		for range random.IntN(20) {
			newest++
			incident := []func(uint64) record.Incident{appFault, gpuFailure}[random.IntN(2)](newest - random.Uint64N(min(newest, 3)))
			incident.Last, incident.Lines = next.State.Saved.Wall, []string{padding(16 << random.IntN(11))}
			next.Incidents = append(next.Incidents, incident)
		}
		must(t, j.Commit(next))
		must(t, j.SetReports(map[string]record.Report{fmt.Sprint(round): {}}, []string{fmt.Sprint(random.IntN(300))}))
		if round%10 == 0 {
			j, _ = restart(t, j)
		}
	}
	if size := fileSize(t, j.disk.path); size > j.disk.limit || size < j.disk.limit/2 {
		t.Fatalf("the file has %d bytes, with a limit of %d", size, j.disk.limit)
	}
}

func TestBacklogThatFitsIsStoredWhole(t *testing.T) {
	for _, count := range []uint64{3000, 22_000} {
		d := newDisk(t)
		d.limit = maxFileBytes
		j, _ := start(t, d)
		must(t, j.Commit(changes(series(1, count, appFault)...)))
		wantStatus(t, j, true)
		j, _ = restart(t, j)
		wantEqual(t, allSerials(t, j), countdown(count, 1))
	}
}

func TestBacklogOfThirtyThousandFillsTheJournalAndIsReported(t *testing.T) {
	d := newDisk(t)
	d.limit = maxFileBytes
	j, _ := start(t, d)
	must(t, j.Commit(changes(gpuFailure(1))))
	for _, newest := range []uint64{30_001, 33_001} { // the second finds it full
		must(t, j.Commit(changes(series(allSerials(t, j)[0]+1, newest, appFault)...)))
		wantStatus(t, j, true, "limit of 64 MiB", "dropped before their 30 days")
		j, _ = restart(t, j)
		kept := allSerials(t, j)
		if len(kept) < 23_000 {
			t.Fatalf("only %d incidents were kept", len(kept))
		}
		wantEqual(t, kept, append(countdown(newest, newest+2-uint64(len(kept))), 1))
	}
}

func TestOneLargeCommitKeepsWhatManySmallOnesWould(t *testing.T) {
	for _, size := range []int{10, 700, 1700, 3000, 9000} {
		random := rand.New(rand.NewPCG(uint64(size), 0))
		incidents := series(1, uint64(8<<20/(size+500)), func(serial uint64) record.Incident {
			incident := appFault(serial)
			if serial%50 == 0 {
				incident = gpuFailure(serial)
			}
			incident.Lines = []string{strings.Repeat("x", size/2+random.IntN(size))}
			return incident
		})
		gradual, _ := start(t, newDisk(t))
		for batch := range slices.Chunk(incidents, 100<<10/(size+500)) {
			must(t, gradual.Commit(changes(batch...)))
		}
		wantStatus(t, gradual, true, "limit of 2 MiB")
		sudden, _ := start(t, newDisk(t))
		for batch := range slices.Chunk(incidents, len(incidents)/3+1) {
			must(t, sudden.Commit(changes(batch...)))
		}
		wantStatus(t, sudden, true, "limit of 2 MiB")

		got, want := allSerials(t, sudden), allSerials(t, gradual)
		if len(got) < len(want)*8/10 {
			t.Errorf("of about %d bytes each: kept %d, where small commits keep %d", size, len(got), len(want))
		}
		for serial := uint64(50); serial <= uint64(len(incidents)); serial += 50 {
			if !slices.Contains(got, serial) {
				t.Errorf("of about %d bytes each: failure %d was dropped before noise", size, serial)
			}
		}
		flood(t, sudden, series(100_000, 100_200, appFault))
	}
}
