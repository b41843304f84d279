package ranks

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// The generator plays a job's last minutes, and knows who caused them. Its lines have the shapes of PyTorch's
// ProcessGroupNCCL.cpp and torchrun, of Gloo's TCP transport, and of NCCL's net_ib.

type fault string

const (
	hangs      fault = "a rank hangs on the CPU"
	raises     fault = "a rank raises an exception"
	isKilled   fault = "a rank is killed"
	mismatches fault = "a rank calls another collective"
	losesLink  fault = "a node's link dies"
	freezes    fault = "a GPU freezes in a collective"
)

var faults = []fault{hangs, raises, isKilled, mismatches, losesLink, freezes}

type release int

const (
	torch21 release = iota // no global ranks, groups or times
	torch23                // no times
	torch25
	torch26 // tells the other ranks, and waits a minute before it aborts
	gloo
	releases
)

// midnight is when the first timeout is due, so that the times of day wrap round.
var midnight = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)

const never = 24 * time.Hour

type story struct {
	*rand.Rand
	fault        fault
	release      release
	pods, perPod int
	culprit      int
	// tensor is the size of the groups within a pod, or 1 if all ranks use the default group.
	tensor    int
	isChatty  bool
	isDamaged bool
	events    [][]event // by block of ranks
}

// An event is something that a rank prints, and when it then ends its process.
type event struct {
	rank        int
	at, exitsAt time.Duration
	exitCode    int
	text        string
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newStory(seed uint64) *story {
	r := rand.New(rand.NewPCG(seed, 0))
	s := &story{Rand: r, fault: pick(r, faults...), release: release(r.IntN(int(releases))), perPod: pick(r, 1, 1, 2, 4, 8), tensor: 1}
	s.pods = max(1+r.IntN(max(2<<r.IntN(9)/s.perPod, 1)), 2/s.perPod)
	if s.fault == losesLink {
		s.pods, s.release = max(s.pods, 2), min(s.release, torch26)
	}
	if s.perPod > 1 && s.pods > 1 && s.release != gloo && r.IntN(3) == 0 {
		s.tensor = pick(r, 2, s.perPod)
	}
	s.culprit, s.isChatty, s.isDamaged = r.IntN(s.size()), r.IntN(2) == 0, r.IntN(3) == 0
	s.events = make([][]event, s.pods)
	s.play()
	return s
}

func (s *story) size() int { return s.pods * s.perPod }

func (s *story) upTo(limit time.Duration) time.Duration { return time.Duration(s.Int64N(int64(limit))) }

func (s *story) add(e event) { s.events[e.rank/s.perPod] = append(s.events[e.rank/s.perPod], e) }

func (s *story) play() {
	// One innocent rank may wait for the culprit outside any collective, as for a file.
	bystander := Unknown
	if s.fault == hangs && s.IntN(8) == 0 {
		bystander = s.IntN(s.size())
	}
	skew, acrossGroups := pick(s.Rand, 50*time.Millisecond, 50*time.Millisecond, time.Second, 4*time.Second), s.upTo(50*time.Second)
	for rank := range s.size() {
		at, isCulprit := s.upTo(skew), rank == s.culprit
		if rank/s.tensor != s.culprit/s.tensor && s.tensor > 1 {
			at += acrossGroups
		}
		distance := (rank/s.perPod - s.culprit/s.perPod + s.pods) % s.pods
		switch {
		case isCulprit && s.fault == raises:
			s.add(event{rank, -10 * time.Minute, -10*time.Minute + time.Second, 1, s.traceback(rank, "KeyError: 'label'")})
		case isCulprit && s.fault == isKilled:
			s.add(event{rank, -10 * time.Minute, -10 * time.Minute, -9, ""})
		case isCulprit && s.fault == hangs, rank == bystander:
			s.tell(rank, 41)
		case s.fault == losesLink && rank%s.perPod == 0 && (distance <= 1 || distance == s.pods-1) && s.IntN(4) > 0:
			s.loseLink(rank, distance)
		case s.fault == losesLink && rank%s.perPod == 0 && (distance == 2 || distance == s.pods-2) && s.IntN(2) == 0:
			// The culprit's neighbour has given up, and so no longer answers its own.
			s.noAnswer(rank, (s.culprit/s.perPod+map[bool]int{true: 1, false: s.pods - 1}[distance == 2])%s.pods, -7*time.Minute)
		case s.release == gloo && (s.fault == raises || s.fault == isKilled):
			at = -10*time.Minute + time.Second
			s.add(event{rank, at, at + 2*time.Second, 1, s.traceback(rank, "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer ["+address(s.IntN(s.pods))+"]:4711")})
		case s.release == gloo:
			at = s.upTo(50 * time.Millisecond) // the first to go takes the others with it
			s.add(event{rank, at, at + 2*time.Second, 1, s.traceback(rank, "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete")})
		default:
			if at > 2*time.Second {
				s.tell(rank, pick(s.Rand, 42, 41+1/s.tensor))
			}
			s.timeOut(rank, at)
		}
	}
}

func address(block int) string { return fmt.Sprintf("10.1.%d.%d", block/200, block%200+2) }

func (s *story) loseLink(rank, distance int) {
	own := s.culprit / s.perPod
	if distance > 0 {
		s.noAnswer(rank, own, -9*time.Minute)
		return
	}
	s.noAnswer(rank, (own+1)%s.pods, -9*time.Minute)
	if s.IntN(2) == 0 {
		s.noAnswer(rank, (own+s.pods-1)%s.pods, -9*time.Minute)
	}
}

func (s *story) noAnswer(rank, block int, at time.Duration) {
	status := pick(s.Rand, "error 12, opcode 0, len 0, vendor err 129 (Recv)", "status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_0",
		"status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_0")
	text := fmt.Sprintf("pod:7:90 [0] transport/net_ib.cc:1698 NCCL WARN NET/IB: Got completion from peer %s<41312> with %s\n", address(block), status)
	text += s.prefix(rank, at) + fmt.Sprintf("[Rank %d] found async exception when checking for NCCL errors: NCCL error: remote process exited or there was a network error\n", rank)
	s.add(event{rank, at, at + s.abortDelay(), -6, text})
}

func (s *story) prefix(rank int, at time.Duration) string {
	switch s.release {
	case torch21:
		return "[E ProcessGroupNCCL.cpp:475] "
	case torch23:
		return fmt.Sprintf("[rank%d]:[E ProcessGroupNCCL.cpp:563] ", rank)
	}
	return fmt.Sprintf("[rank%d]:[E%s ProcessGroupNCCL.cpp:632] ", rank, midnight.Add(at).Format("102 15:04:05.000000000"))
}

func (s *story) abortDelay() time.Duration {
	if s.release == torch26 {
		return time.Minute
	}
	return 200 * time.Millisecond
}

func (s *story) traceback(rank int, last string) string {
	prefix := fmt.Sprintf("[rank%d]: ", rank)
	if s.release == torch21 {
		prefix = ""
	}
	return prefix + "Traceback (most recent call last):\n" + prefix + "  File \"train.py\", line 9, in <module>\n" + prefix + "    step()\n" + prefix + last + "\n"
}

// tell has a rank hear of another's timeout, with the last collective of the default group that it enqueued.
func (s *story) tell(rank, enqueued int) {
	if s.release == torch26 {
		s.add(event{rank: rank, at: 2 * time.Second, exitsAt: never, text: s.prefix(rank, 2*time.Second) + fmt.Sprintf(
			"[PG ID 0 PG GUID 0(default_pg) Rank %d] Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug info. "+
				"Last enqueued NCCL work: %d, last completed NCCL work: 41.This is most likely caused by incorrect usages of collectives\n", rank, enqueued)})
	}
}

// timeOut has a rank wait in the culprit's tensor group if it is in that, and else in its data-parallel group.
func (s *story) timeOut(rank int, at time.Duration) {
	id, guid, inGroup, sequence, operation := 0, "0(default_pg)", rank, 42, "ALLREDUCE"
	switch {
	case s.tensor == 1:
	case rank/s.tensor == s.culprit/s.tensor:
		id, guid, inGroup, sequence = 1, fmt.Sprint(100+rank/s.tensor), rank%s.tensor, 900
	default:
		id, guid, inGroup, sequence, operation = 2, fmt.Sprint(1+rank%s.tensor), rank/s.tensor, pick(s.Rand, 900, 77), "_REDUCE_SCATTER_BASE"
	}
	if rank == s.culprit && s.fault == mismatches {
		operation = "BROADCAST"
	}
	prefix := s.prefix(rank, at)
	caught := fmt.Sprintf("[Rank %d] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=%d, OpType=%s, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n",
		inGroup, sequence, operation)
	text := prefix + caught
	switch s.release {
	case torch23:
		text += prefix + fmt.Sprintf("[PG %d Rank %d] Timeout at NCCL work: %d, last enqueued NCCL work: %[3]d, last completed NCCL work: %d.\n", id, inGroup, sequence, sequence-1)
	case torch25:
		text += prefix + fmt.Sprintf("[PG ID %d PG GUID %s Rank %d] Exception (either an error or timeout) detected by watchdog at work: %d, last enqueued NCCL work: %[4]d, last completed NCCL work: %d.\n",
			id, guid, inGroup, sequence, sequence-1)
	case torch26:
		text += prefix + fmt.Sprintf("[PG ID %d PG GUID %s Rank %d]  failure detected by watchdog at work sequence id: %d PG status: last enqueued work: %[4]d, last completed work: %d\n",
			id, guid, inGroup, sequence, sequence-1)
	}
	s.add(event{rank: rank, at: at, exitsAt: never, text: text})
	at += s.abortDelay()
	s.add(event{rank, at, at, -6, s.prefix(rank, at) + fmt.Sprintf("[Rank %d] To avoid data inconsistency, we are taking the entire process down.\n", inGroup) +
		"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  " + caught + "frame #0: c10::Error::Error() + 0x96\nframe #1: clone + 0x44\n"})
}

// firstExit returns the event that ends a pod: torchrun stops its other ranks.
func firstExit(events []event) event {
	return slices.MinFunc(append([]event{{exitsAt: never}}, events...), func(a, b event) int { return cmp.Compare(a.exitsAt, b.exitsAt) })
}

// job returns what there is to see at some moment, and the culprit's pod.
func (s *story) job() (job Job, culprit string) {
	now, deletedAt := pick(s.Rand, time.Hour, time.Hour, time.Hour, s.upTo(2*time.Minute)), never
	if s.IntN(2) == 0 { // the job's controller stops the other pods when one has failed
		deletedAt = firstExit(slices.Concat(s.events...)).exitsAt + 5*time.Second + s.upTo(30*time.Second)
	}
	job = Job{Size: s.pods, Now: midnight.Add(now), SpansPods: s.IntN(2) == 0}
	// An elastic rendezvous gives out the blocks in any order.
	indexes := s.Perm(s.pods)
	if s.IntN(4) > 0 {
		slices.Sort(indexes)
	}
	processes := pick(s.Rand, 0, s.perPod)
	for block, index := range indexes {
		pod := s.podAt(block, now, deletedAt)
		pod.Name, pod.Index, pod.Processes = fmt.Sprint("train-", index), index, processes
		job.Pods = append(job.Pods, pod)
	}
	culprit = job.Pods[s.culprit/s.perPod].Name
	for i := 0; s.isDamaged && i <= s.IntN(3) && len(job.Pods) > 0; i++ {
		job.Pods = s.damage(job.Pods, pick(s.Rand, s.IntN(len(job.Pods)), min(s.culprit/s.perPod, len(job.Pods)-1)))
	}
	return job, culprit
}

func (s *story) podAt(block int, now, deletedAt time.Duration) Pod {
	pod := Pod{Node: fmt.Sprint("n", block), Addresses: []string{address(block)}, GPUCount: s.perPod, HasLog: true, Since: midnight.Add(-5 * time.Hour)}
	var log strings.Builder
	if s.isChatty || block == 0 {
		log.WriteString("step 40 loss 2.1\nstep 41 loss 2.0\n")
	}
	exit := firstExit(s.events[block])
	until := min(exit.exitsAt+100*time.Millisecond, deletedAt, now)
	slices.SortStableFunc(s.events[block], func(a, b event) int { return cmp.Compare(a.at, b.at) })
	for _, e := range s.events[block] {
		if e.at <= until {
			log.WriteString(e.text)
		}
	}
	launcher := func(level string) string {
		return level + midnight.Add(until).Format("0102 15:04:05.000000") + " 1 api.py:900] "
	}
	switch until {
	case now:
	case deletedAt:
		pod.State, pod.End = pick(s.Rand, Stopped, Failed), midnight.Add(until)
		log.WriteString(launcher("W") + "Received 15 death signal, shutting down workers\n")
		log.WriteString(strings.Repeat(launcher("W")+"Sending process 70 closing signal SIGTERM\n", s.perPod))
	default:
		pod.State, pod.End = Failed, midnight.Add(until+time.Second)
		log.WriteString(strings.Repeat(launcher("W")+"Sending process 70 closing signal SIGTERM\n", s.perPod-1))
		fmt.Fprintf(&log, "%sfailed (exitcode: %d) local_rank: %d (pid: 71) of binary: python\n", launcher("E"), exit.exitCode, exit.rank%s.perPod)
		log.WriteString("Traceback (most recent call last):\n  File \"torchrun\", line 8, in <module>\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \ntrain.py FAILED\n")
		fmt.Fprintf(&log, "Root Cause (first observed failure):\n  rank      : %d (local_rank: %d)\n", exit.rank, exit.rank%s.perPod)
	}
	pod.Log = log.String()
	return pod
}

// damage loses one pod's log, or a part of it, or the pod.
func (s *story) damage(pods []Pod, i int) []Pod {
	pod := &pods[i]
	lines := slices.Collect(strings.Lines(pod.Log))
	switch harm := s.IntN(4); {
	case harm == 0:
		pod.Log, pod.HasLog = "", false
	case harm == 1 && strings.HasPrefix(pod.Log, "step"): // only a log that grows is rotated
		pod.Log = strings.Join(lines[1+s.IntN(len(lines)):], "")
	case harm == 2 && len(lines) > 0:
		last := s.IntN(len(lines))
		pod.Log = strings.Join(lines[:last], "") + lines[last][:max(len(lines[last])/3, 1)]
	case harm == 3:
		return slices.Delete(pods, i, i+1)
	}
	return pods
}
