package ranks

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A stance is what a rank's lines show. A later one in this list outranks an earlier one.
type stance int

const (
	silent stance = iota
	// unclear has trouble whose start or meaning is not in the log.
	unclear
	// told heard of another rank's timeout, and had none of its own.
	told
	// stuck has a watchdog that no longer runs.
	stuck
	// died and waiting are final: whichever comes first counts.
	died
	waiting
)

// A testimony is what one rank said.
type testimony struct {
	stance stance
	line   string
	// hasTimedOut tells a wait that ran out from one that an error ended.
	hasTimedOut bool
	call        call
	at          model.Optional[time.Duration] // the time of day
	// enqueued and completed are those of a rank that was told.
	enqueued, completed int
}

// A call is a collective that did not end. Gloo's errors give none of it.
type call struct {
	group     string
	groupRank model.Optional[int]
	sequence  model.Optional[int]
	operation string
	sizes     string
}

// A transcript is what one pod's log shows.
type transcript struct {
	// said is by global rank, with Unknown for the lines that have none.
	said map[int]*testimony
	// mentioned holds the ranks within a group of lines that have no global rank.
	mentioned []int
	// unanswered and hungUp hold the addresses of peers.
	unanswered, hungUp []string

	// What the launcher said: which rank failed first, and how many it then stopped.
	failedLocal model.Optional[int]
	failedCode  int
	failedLine  string
	stopped     int
	stoppedAt   model.Optional[time.Duration]

	// linesBefore and linesAfter count the ordinary lines around the trouble.
	linesBefore, linesAfter int
	startsInTraceback       bool
	beginsAt                model.Optional[time.Duration]
}

const longestLine = 2 << 10

func readTranscript(log string) *transcript {
	t := &transcript{said: map[int]*testimony{}}
	hasGlobalRanks := globalRank.MatchString(log)
	first, _, _ := strings.Cut(log, "\n")
	t.startsInTraceback = strings.Contains(first, "frame #") || strings.Contains(first, `  File "`)
	for line := range strings.FieldsFuncSeq(log, func(r rune) bool { return r == '\n' || r == '\r' }) {
		// Ranks share the log, so one's line can begin in the middle of another's.
		var starts [][]int
		if strings.Contains(line, "[rank") {
			starts = globalRank.FindAllStringSubmatchIndex(line, -1)
		}
		if len(starts) == 0 {
			t.readUnsigned(line[:min(len(line), longestLine)], hasGlobalRanks)
		}
		for i, start := range starts {
			end := len(line)
			if i+1 < len(starts) {
				end = starts[i+1][0]
			}
			t.readSigned(number(line[start[2]:start[3]]), line[start[1]:min(end, start[1]+longestLine)])
		}
	}
	return t
}

func (t *transcript) readSigned(rank int, text string) {
	heard := t.interpret(text)
	if t.failedLocal.Known && heard.stance >= told {
		// The launcher has restarted its ranks, and only their latest attempt counts.
		*t = transcript{said: map[int]*testimony{}, linesBefore: t.linesBefore + 1}
	}
	if heard.stance == died && !strings.HasPrefix(text, " ") {
		rank = Unknown // PyTorch's hook for uncaught exceptions leaves a space, so this prefix is torchrun's
	}
	t.hear(rank, heard)
}

func (t *transcript) readUnsigned(line string, hasGlobalRanks bool) {
	if match := find(firstFailure, "exitcode", line); match != nil {
		t.failedCode, t.failedLocal, t.failedLine = number(match[1]), model.Some(number(match[2])), line
		return
	}
	if stoppingRank.MatchString(line) {
		t.stopped, t.stoppedAt = t.stopped+1, cmp.Or(t.stoppedAt, timeIn(line))
		return
	}
	if t.hasLauncher() { // the rest is the launcher's report, which quotes its ranks
		if match := find(reportedRank, "local_rank", line); match != nil {
			t.hear(number(match[1]), testimony{})
		}
		t.count(line)
		return
	}
	heard, rank := t.interpret(line), Unknown
	if inGroup := heard.call.groupRank; inGroup.Known && hasGlobalRanks {
		t.mentioned = append(t.mentioned, inGroup.Value)
	} else if inGroup.Known {
		rank = inGroup.Value // newWorld checks that these fit together as global ranks
	}
	t.hear(rank, heard)
}

// interpret reads one line, without its global rank.
func (t *transcript) interpret(line string) (heard testimony) {
	heard.line = strings.TrimSpace(line)
	if match := find(groupRank, "Rank ", line); match != nil {
		heard.call = call{group: match[1], groupRank: model.Some(number(match[2]))}
	}
	if match := find(noAnswer, "Got completion", line); match != nil {
		t.unanswered = append(t.unanswered, strings.TrimPrefix(match[1], "::ffff:"))
	}
	if match := find(timedOut, "WorkNCCL", line); match != nil {
		heard.stance, heard.hasTimedOut, heard.at = waiting, true, timeIn(line)
		heard.call.operation, heard.call.sizes = match[2], match[3]
		heard.call.sequence = model.Optional[int]{Value: number(match[1]), Known: match[1] != ""}
		return heard
	}
	if match := find(failedAt, " work", line); match != nil {
		heard.stance, heard.at, heard.call.sequence = waiting, timeIn(line), model.Some(number(match[1]))
		heard.hasTimedOut = true // unless another line names an error
		return heard
	}
	if match := find(fingerprint, "FingerPrint", line); match != nil {
		heard.stance = waiting
		heard.call = call{groupRank: model.Some(number(match[1])), sequence: model.Some(number(match[2])), operation: match[3], sizes: match[4]}
		return heard
	}
	if match := find(toldToDump, "Received a", line); match != nil {
		heard.stance, heard.enqueued, heard.completed = told, number(match[1]), number(match[2])
		if strings.Contains(line, "this local rank") { // its own watchdog fired
			heard.stance, heard.call = waiting, call{}
		}
		return heard
	}
	switch {
	case stuckWords.isIn(line):
		heard.stance = stuck
	case storeWords.isIn(line), isFrame(strings.TrimPrefix(line, " ")) && !aftermath.isIn(line):
	case find(glooTimedOut, "Timed out", line) != nil:
		heard.stance, heard.hasTimedOut = waiting, true
	case lostWords.isIn(line) && transportWords.isIn(line):
		if match := closedBy.FindStringSubmatch(line); match != nil {
			t.hungUp = append(t.hungUp, strings.TrimPrefix(match[1]+match[2], "::ffff:"))
		}
		heard.stance = waiting
	case isException(line) && !secondHand.MatchString(line):
		heard.stance = died
	case isException(line), aftermath.isIn(line):
		heard.stance = unclear
	}
	return heard
}

// hear adds a line to what a rank has said.
func (t *transcript) hear(rank int, heard testimony) {
	if heard.stance == silent {
		t.count(heard.line)
		if _, isKnown := t.said[rank]; !isKnown && rank != Unknown {
			t.said[rank] = &testimony{}
		}
		return
	}
	t.linesAfter = 0
	known := t.said[rank]
	switch {
	case known == nil, known.stance < died && heard.stance > known.stance && !known.isFollowedBy(heard):
		t.said[rank] = &heard
	case known.stance == waiting && heard.stance == waiting:
		known.add(heard)
	}
}

// isFollowedBy reports whether an exception only comes after one that is about the peers, or after their timeouts.
func (known *testimony) isFollowedBy(heard testimony) bool {
	return heard.stance == died && (known.stance == told || known.stance == unclear && isException(known.line))
}

// add fills in the first wait from later lines about the same collective: only one line has its group, and only another its type.
func (known *testimony) add(heard testimony) {
	mine, its := &known.call, heard.call
	if isError := !heard.hasTimedOut; isError && mine.sequence.Known && mine.operation == "" {
		known.hasTimedOut = false
	}
	if mine.sequence.Known && mine.sequence != its.sequence {
		return
	}
	*mine = call{
		cmp.Or(mine.group, its.group), cmp.Or(mine.groupRank, its.groupRank), cmp.Or(mine.sequence, its.sequence),
		cmp.Or(mine.operation, its.operation), cmp.Or(mine.sizes, its.sizes),
	}
	known.hasTimedOut, known.at = known.hasTimedOut || its.operation != "" && heard.hasTimedOut, cmp.Or(known.at, heard.at)
}

func (t *transcript) count(line string) {
	switch {
	case isFrame(line), chatter.isIn(line), storeWords.isIn(line):
	case t.hasLauncher(), t.has(unclear, told, stuck, died, waiting):
		t.linesAfter++
	default:
		if t.linesBefore++; t.linesBefore == 1 {
			t.beginsAt = timeIn(line)
		}
	}
}

func (t *transcript) hasLauncher() bool { return t.failedLocal.Known || t.stopped > 0 }

func (t *transcript) has(stances ...stance) bool {
	for _, said := range t.said {
		if slices.Contains(stances, said.stance) {
			return true
		}
	}
	return false
}

// find spares a pattern the lines that lack a word of it, which are nearly all.
func find(pattern *regexp.Regexp, word, line string) []string {
	if !strings.Contains(line, word) {
		return nil
	}
	return pattern.FindStringSubmatch(line)
}

// number reads digits that a pattern has matched, and so cannot fail.
func number(digits string) int {
	n, _ := strconv.Atoi(digits)
	return n
}

func timeIn(line string) (at model.Optional[time.Duration]) {
	if match := timeOfDay.FindStringSubmatch(line); match != nil {
		at = model.Some(time.Duration(number(match[1])*3600+number(match[2])*60+number(match[3])) * time.Second)
	}
	return at
}
