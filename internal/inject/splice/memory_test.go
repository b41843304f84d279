package splice

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// heldAtTheEnd rewrites copies of a document, and returns how much memory is in
// use when it comes to the last, for each byte of the text.
func heldAtTheEnd(tb testing.TB, document string, size int) (ratio float64) {
	tb.Helper()
	before, left := liveHeap(), size/len(document)
	text := strings.Repeat(document, left)
	_, err := Rewrite(text, func(v *Value) error {
		v.Set("added", Literal("1"))
		if left--; left == 0 {
			ratio = float64(liveHeap()-before) / float64(len(text))
		}
		return nil
	})
	if err != nil || left != 0 {
		tb.Fatalf("%v, with %d documents left", err, left)
	}
	return ratio
}

var samples = map[string]string{
	"YAML": "---\nitems:\n" + strings.Repeat("- {name: a, ports: [1, 2]}\n", 40),
	"JSON": `{"items": [` + strings.Repeat(`{"name": "a", "ports": [1, 2]}, `, 40) + "{}]}\n",
}

func TestOnlyOneDocumentIsHeldParsed(t *testing.T) {
	for name, document := range samples {
		if ratio := heldAtTheEnd(t, document, 512<<10); ratio > 5 {
			t.Errorf("%s takes %.0f times its size", name, ratio)
		}
	}
}

func BenchmarkMemory(b *testing.B) {
	for _, size := range []int{1 << 20, 8 << 20} {
		b.Run(fmt.Sprint(size>>20, "MiB"), func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(heldAtTheEnd(b, samples["YAML"], size), "held-B/input-B")
			}
		})
	}
}
