package main

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func figureOf(rounds ...float64) (f figure) {
	for _, round := range rounds {
		f = f.with(round)
	}
	return f
}

func TestAPercentileIsOfAllRoundsTogether(t *testing.T) {
	timings := make(samples, 2)
	for n := 200; n > 0; n-- {
		timings[(n-1)/100] = append(timings[(n-1)/100], float64(n))
	}
	for p, want := range map[float64]figure{50: {100, []float64{50, 150}}, 99: {198, []float64{99, 199}}} {
		if got := timings.percentile(p); got.value != want.value || !slices.Equal(got.rounds, want.rounds) {
			t.Errorf("p%g = %v, want %v", p, got, want)
		}
	}
	if got := make(samples, 3).percentile(99); got.known() {
		t.Errorf("rounds with no samples gave %v", got)
	}
}

func TestARowIsJudgedOnlyByWhatWasMeasured(t *testing.T) {
	ours := figureOf(0.001, 0.009, 0.003)
	for _, c := range []struct {
		reference figure
		target    target
		want      string
	}{
		{figureOf(0.01, 0.01, 0.006), target{ratioAtMost: 0.5}, "3 ms|NPD: 10 ms|0.300× (0.100–0.900)|≤ 0.5×|met"},
		{figureOf(0.002, 0.006), target{ratioAtMost: 0.5}, "3 ms|NPD: 4 ms|0.750× (0.500–1.50)|≤ 0.5×|**missed**"},
		{figureOf(0.001), target{ratioAtLeast: 5}, "3 ms|NPD: 1 ms|3×|≥ 5×|**missed**"},
		{figureOf(0.0005), target{ratioAtLeast: 5}, "3 ms|NPD: 0.500 ms|6×|≥ 5×|met"},
		{figureOf(0.001), target{ratioAtMost: 2, atMost: new(0.004)}, "3 ms|NPD: 1 ms|3×|≤ 2× or ≤ 4 ms|met"},
		{figure{}, target{ratioAtMost: 0.5}, "3 ms (1 ms–9 ms)|||≤ 0.5×|not judged"},
		{figure{}, target{atMost: new(0.0)}, "3 ms (1 ms–9 ms)|||≤ 0 ms|**missed**"},
	} {
		if got := strings.Join(row{"", duration, ours, "NPD", c.reference, c.target}.cells()[1:], "|"); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func TestNumbersKeepThreeDigits(t *testing.T) {
	for value, want := range map[float64]string{0: "0", 0.012345: "0.0123", 1.257: "1.26", 999: "999", 1234.5678: "1,235", 1e6: "1,000,000"} {
		if got := number(value); got != want {
			t.Errorf("number(%g) = %s, want %s", value, got, want)
		}
	}
}

func TestEachReadOfTheFeedIsOneRecord(t *testing.T) {
	fifo := t.TempDir() + "/kmsg"
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := openFeed(fifo)
	if err != nil {
		t.Fatal(err)
	}
	defer f.close()
	if err := f.stage([]string{"staged", "staged too"}).release(t.Context()); err != nil {
		t.Fatal(err)
	}
	if err := f.write(t.Context(), f.record("written")); err != nil {
		t.Fatal(err)
	}
	buffer := make([]byte, 8192)
	for _, want := range []string{"staged\n", "staged too\n", "written\n"} {
		n, err := unix.Read(f.fd, buffer)
		if _, got, _ := strings.Cut(string(buffer[:max(n, 0)]), ";"); got != want {
			t.Errorf("read %q and %v, want %q", got, err, want)
		}
	}
}
