package ranks

import (
	"regexp"
	"strings"
)

// The wordings of PyTorch's torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp.
var (
	// globalRank starts the lines of c10d's log and of an uncaught exception, from PyTorch 2.2 and 2.3.
	globalRank = regexp.MustCompile(`\[rank(\d{1,6})\]:`)
	// groupRank is "[Rank 2]", "[PG 1 Rank 2]", "[PG 0 (default_pg) Rank 2]" or "[PG ID 0 PG GUID 0(default_pg) Rank 2]".
	// The ID counts the groups of one process, and only the GUID is the same for all members.
	groupRank = regexp.MustCompile(`\[(?:PG (?:ID \d+ PG GUID )?([^\]]{1,100}?) )?Rank (\d{1,6})\]`)
	// timedOut has no sizes in old releases.
	timedOut = regexp.MustCompile(`collective operation timeout: WorkNCCL\((?:SeqNum=(\d{1,18}))?(?:, )?(?:OpType=(\w+))?(?:, (NumelIn=\d+, NumelOut=\d+))?`)
	// failedAt follows a timeout or an error, in its three wordings, the oldest first.
	failedAt = regexp.MustCompile(`(?:Timeout at NCCL work|detected by watchdog at work|detected by watchdog at work sequence id): (\d{1,18})`)
	// toldToDump has the counters of the default group, whichever group timed out.
	toldToDump = regexp.MustCompile(`Received a (?:global )?(?:dump signal|timeout).*Last enqueued NCCL work: (-?\d{1,18}), last completed NCCL work: (-?\d{1,18})`)
	stuckWords = words{"watchdog got stuck for", "Heartbeat monitor timed out"}
	// storeWords are those of the monitor thread when rank 0 has gone. A rank that hangs prints them too.
	storeWords = words{"should dump", "TCPStore.cpp", "socket.cpp"}
)

// fingerprint is a rank's own collective, under TORCH_DISTRIBUTED_DEBUG=DETAIL (ProcessGroupWrapper.cpp).
var fingerprint = regexp.MustCompile(`Rank (\d{1,6}) is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,18})(?:, )?OpType=(\w+)(?:, (TensorShape=\[[^\]]*\]))?`)

// The wordings of Gloo's gloo/transport/tcp, and of NCCL's src/transport/net_ib and src/misc/socket.cc.
var (
	glooTimedOut = regexp.MustCompile(`Timed out waiting \d+ms for (?:recv|send) operation`)
	lostWords    = words{
		"Connection closed by peer", "Connection reset by peer", "Connection closed by remote peer", "Read error [", "pair closure",
		"ncclRemoteError", "remote process exited", "Got completion ", "NCCL communicator was aborted",
	}
	// transportWords tell those from the same errors of a data loader or a logger.
	transportWords = words{"gloo", "Gloo", "NCCL", "nccl", "NET/", "by peer [", "Read error ["}
	// closedBy is a peer that hung up: Gloo writes "[10.0.0.7]:41312", and NCCL "10.0.0.7<41312>".
	closedBy = regexp.MustCompile(`(?:closed by peer|Read error) \[([\w.:]+)\]|closed by remote peer ([\w.:-]+)<`)
	// noAnswer is status 12: the retries ran out. NCCL prints "error 12" up to 2.19, and the status's name from 2.28.7.
	noAnswer = regexp.MustCompile(`Got completion from peer ([\w.:-]+)(?:%\w+)?<\d+> with (?:error |status=(?:\w+\()?)12\b`)
)

// The wordings of Python, and of torchrun's torch/distributed/elastic/multiprocessing/api.py.
var (
	exception = regexp.MustCompile(`^ ?(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?::|$)`)
	// secondHand matches an exception that another rank's failure, or a signal, can bring about.
	secondHand = regexp.MustCompile(`(?i)nccl|nvlink|gloo|c10d|torch\.distributed|collective|rank|connection|socket|store|broken ?pipe|time(d )?out|` +
		`signal|sigterm|terminated|interrupt|EOFError|unspecified launch failure|unknown error|CU(BLAS|DNN)_STATUS|ChildFailed|Process(Exited|Raised)|CalledProcess`)
	firstFailure = regexp.MustCompile(`failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3})`)
	reportedRank = regexp.MustCompile(`rank +: (\d{1,6}) \(local_rank: \d+\)`)
	stoppingRank = regexp.MustCompile(`Sending process \d+ closing signal`)
	// aftermath is what follows a rank's error. With no error before it, the log has lost its start.
	aftermath = words{
		"Some NCCL operations have failed", "taking the entire process down", "watchdog thread terminated", "terminate called", "what():",
		"Traceback (most recent", "NCCL error", "gloo::", "SIGABRT", "ChildFailedError", "Root Cause", "error_file:", "traceback :",
	}
	// chatter may come in the middle of errors, and so does not show that a log has their start.
	chatter = words{"NCCL", "Exception raised from", "death signal"}

	timeOfDay = regexp.MustCompile(`(\d\d):(\d\d):(\d\d)`)
)

// isFrame reports whether a line is part of a stack trace, native or Python's.
func isFrame(line string) bool {
	return strings.HasPrefix(line, " ") || strings.Contains(line, "frame #") || strings.Contains(line, `  File "`)
}

func isException(line string) bool {
	return words{"Error", "Exception"}.isIn(line) && exception.MatchString(line)
}

// words are fixed texts, of which any may match.
type words []string

func (w words) isIn(line string) bool {
	for _, word := range w {
		if strings.Contains(line, word) {
			return true
		}
	}
	return false
}
