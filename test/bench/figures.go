package main

import (
	"math"
	"slices"
)

// A figure is a result, and what each round made of it. Its zero value is one
// that was not measured.
type figure struct {
	value  float64
	rounds []float64
}

func (f figure) known() bool { return len(f.rounds) > 0 }

// with takes one more round. The value is their median.
func (f figure) with(round float64) figure {
	f.rounds = append(slices.Clip(f.rounds), round)
	sorted := slices.Sorted(slices.Values(f.rounds))
	f.value = (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
	return f
}

// averaged makes the value the mean, for work that comes less often than rounds do.
func (f figure) averaged() figure {
	f.value = 0
	for _, round := range f.rounds {
		f.value += round / float64(len(f.rounds))
	}
	return f
}

// over divides round by round, since the two took their turns together.
func (f figure) over(reference figure) figure {
	ratio := figure{value: f.value / reference.value}
	for i := range min(len(f.rounds), len(reference.rounds)) {
		ratio.rounds = append(ratio.rounds, f.rounds[i]/reference.rounds[i])
	}
	return ratio
}

// samples holds timings in seconds, by round.
type samples [][]float64

// percentile takes its value from all rounds together, as one has too few for a tail.
func (s samples) percentile(p float64) figure {
	var f figure
	for _, round := range s {
		if len(round) > 0 {
			f.rounds = append(f.rounds, nearestRank(round, p))
		}
	}
	if f.known() {
		f.value = nearestRank(slices.Concat(s...), p)
	}
	return f
}

// nearestRank returns the least value that p percent of them do not exceed.
func nearestRank(values []float64, p float64) float64 {
	rank := int(math.Ceil(p * float64(len(values)) / 100))
	return slices.Sorted(slices.Values(values))[max(rank, 1)-1]
}
