package why

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ranks"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// The labels by which each owner tells its pods apart. A TrainJob runs as a JobSet.
const (
	labelJobSet       = "jobset.sigs.k8s.io/jobset-name"
	labelLWS          = "leaderworkerset.sigs.k8s.io/name"
	labelLWSGroup     = "leaderworkerset.sigs.k8s.io/group-index"
	labelLWSWorker    = "leaderworkerset.sigs.k8s.io/worker-index"
	annotationLWSSize = "leaderworkerset.sigs.k8s.io/size"
	labelPodIndex     = "apps.kubernetes.io/pod-index"
)

// A gang is the pods that may run one distributed job, over all its attempts.
type gang struct {
	name string
	pods []*podAnalyzer
}

// gangName is empty for a pod whose owner runs independent replicas.
func gangName(pod *corev1.Pod) string {
	switch owner := parent(&pod.ObjectMeta); {
	case pod.Labels[labelLWS] != "":
		return "group " + pod.Labels[labelLWSGroup] + " of LeaderWorkerSet " + pod.Labels[labelLWS]
	case pod.Labels[labelJobSet] != "":
		return "JobSet " + pod.Labels[labelJobSet]
	case owner != nil && slices.Contains([]string{"Job", "PyTorchJob", "StatefulSet"}, owner.Kind):
		return owner.Kind + " " + owner.Name
	}
	return ""
}

// gangsOf leaves out a job's helpers, such as the pod that fetches its data: where some pods have GPUs, only those are ranks.
func (az *analyzer) gangsOf(pods []*corev1.Pod) (gangs []gang) {
	byName := map[string][]*podAnalyzer{}
	for _, pod := range pods {
		if name := gangName(pod); name != "" {
			byName[name] = append(byName[name], az.forPod(pod))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		members := byName[name]
		if slices.ContainsFunc(members, (*podAnalyzer).usesGPU) {
			members = slices.DeleteFunc(members, func(p *podAnalyzer) bool { return !p.usesGPU() })
		}
		gangs = append(gangs, gang{name, members})
	}
	return gangs
}

// isRankAtWork reports whether a pod has a numbered place in a job, and has not simply finished.
func (p *podAnalyzer) isRankAtWork() bool {
	isServer := p.pod.Labels[labelPodIndex] != "" && !p.usesGPU()
	return gangName(p.pod) != "" && p.index() != ranks.Unknown && p.pod.Status.Phase != corev1.PodSucceeded && !isServer
}

// index returns a pod's place among those of its owner. Kubeflow's operator gives it in the environment.
func (p *podAnalyzer) index() int {
	c, key := p.mainContainer(), batchv1.JobCompletionIndexAnnotation
	text := cmp.Or(p.pod.Labels[labelLWSWorker], p.pod.Annotations[key], p.pod.Labels[key], p.pod.Labels[labelPodIndex], c.firstEnv("PET_NODE_RANK", "NODE_RANK", "RANK"))
	if index, err := strconv.Atoi(text); err == nil && index >= 0 {
		return index
	}
	return ranks.Unknown
}

func (c container) firstEnv(names ...string) (value string) {
	for _, name := range names {
		set, _ := c.env(name)
		value = cmp.Or(value, set)
	}
	return value
}

var (
	processesFlag = regexp.MustCompile(`--nproc[-_]per[-_]node[= ]+["']?(\d+)`)
	nodesFlag     = regexp.MustCompile(`--nnodes[= ]+["']?(\d+)`)
)

// launcherSetting returns a number that torchrun takes from a flag or else from the environment, or 0.
func (c container) launcherSetting(flag *regexp.Regexp, variable string) int {
	text := c.firstEnv(variable)
	if match := flag.FindStringSubmatch(c.commandLine()); match != nil {
		text = match[1]
	}
	number, _ := strconv.Atoi(text) // "auto" leaves it to the count of GPUs
	return max(number, 0)
}

var elasticFlag = regexp.MustCompile(`--rdzv[-_]backend[= ]+["']?(c10d|etcd)`)

func (c container) isElastic() bool {
	backend := c.firstEnv("PET_RDZV_BACKEND")
	return backend != "" && backend != "static" || elasticFlag.MatchString(c.commandLine())
}

func (c container) commandLine() string { return strings.Join(slices.Concat(c.Command, c.Args), " ") }

// slot is the same for a pod and the one that replaces it.
func (p *podAnalyzer) slot() string {
	if owner := parent(&p.pod.ObjectMeta); owner != nil && p.index() != ranks.Unknown {
		return owner.Name + "/" + strconv.Itoa(p.index())
	}
	return p.pod.Name
}

// attemptOf returns for each slot the pod that was created closest to one pod.
func (g gang) attemptOf(anchor *podAnalyzer) []*podAnalyzer {
	distance := func(p *podAnalyzer) int64 {
		return int64(p.pod.CreationTimestamp.Sub(anchor.pod.CreationTimestamp.Time).Abs())
	}
	nearest := map[string]*podAnalyzer{}
	for _, p := range g.pods {
		if other := nearest[p.slot()]; other == nil || distance(p) < distance(other) {
			nearest[p.slot()] = p
		}
	}
	return slices.SortedFunc(maps.Values(nearest), func(a, b *podAnalyzer) int {
		return cmp.Or(cmp.Compare(a.index(), b.index()), byName(a.pod, b.pod))
	})
}

func (g gang) latestAttempt() []*podAnalyzer {
	return g.attemptOf(slices.MaxFunc(g.pods, func(a, b *podAnalyzer) int { return a.pod.CreationTimestamp.Compare(b.pod.CreationTimestamp.Time) }))
}

// failedAttempt returns the attempt of the pod that failed last, or nil.
func (g gang) failedAttempt() []*podAnalyzer {
	failed := slices.DeleteFunc(slices.Clone(g.pods), func(p *podAnalyzer) bool { return p.pod.Status.Phase != corev1.PodFailed })
	if len(failed) == 0 {
		return nil
	}
	return g.attemptOf(slices.MaxFunc(failed, func(a, b *podAnalyzer) int { return a.endedAt().Compare(b.endedAt()) }))
}

// jobOf describes one attempt for the package ranks.
func (az *analyzer) jobOf(g gang, attempt []*podAnalyzer) ranks.Job {
	job := ranks.Job{Reports: az.NCCL[g.name]}
	if az.SavedLogs == nil {
		job.Now = az.Now
	}
	sizes := map[string]int{} // by owner
	var lastStart run
	for _, p := range attempt {
		if r := p.troubledRun(); r.start.After(lastStart.start) {
			lastStart = r
		}
	}
	for _, p := range attempt {
		c, owner := p.mainContainer(), parent(&p.pod.ObjectMeta)
		if own := az.job(Target{owner.Kind, p.pod.Namespace, owner.Name}); own != nil {
			sizes[owner.Name] = int(min(ptr.Deref(own.Spec.Parallelism, 1), ptr.Deref(own.Spec.Completions, 1)))
		}
		inGroup, _ := strconv.Atoi(p.pod.Annotations[annotationLWSSize])
		nodes := c.launcherSetting(nodesFlag, "PET_NNODES")
		job.Size = max(job.Size, inGroup, nodes)
		hasMaster := !slices.Contains([]string{"", "localhost", "127.0.0.1"}, c.firstEnv("MASTER_ADDR", "PET_MASTER_ADDR"))
		job.SpansPods = job.SpansPods || nodes > 1 || inGroup > 1 || hasMaster
		job.IsElastic = job.IsElastic || c.isElastic()

		pod := p.asRanks()
		// The log of a run that was over before another began is of an earlier attempt.
		if c.status.State.Terminated == nil && !pod.End.IsZero() && pod.End.Before(lastStart.start) {
			pod.Log, pod.HasLog = "", false
		}
		job.Pods = append(job.Pods, pod)
	}
	inJobs := 0
	for _, size := range sizes {
		inJobs += size
	}
	job.Size = max(job.Size, inJobs)
	for i := 0; len(sizes) > 1 && i < len(job.Pods); i++ { // each Job of a JobSet counts from 0
		job.Pods[i].Index = ranks.Unknown
	}
	return job
}

// asRanks describes the pod's troubled run.
func (p *podAnalyzer) asRanks() ranks.Pod {
	r := p.troubledRun()
	c := r.container
	pod := ranks.Pod{
		Name: p.pod.Name, Node: p.pod.Spec.NodeName, Addresses: p.addresses(), Index: p.index(),
		Processes: c.launcherSetting(processesFlag, "PET_NPROC_PER_NODE"), GPUCount: int(c.Resources.Limits.Name(capacity.GPU, "").Value()),
		Since: p.pod.CreationTimestamp.Time, End: r.end, IsStalled: p.stall() != nil,
	}
	isPrevious := r.isOver && c.status.State.Terminated == nil
	isFirstRun := c.status.RestartCount == 0 || c.status.RestartCount == 1 && isPrevious && c.isRunning()
	if !isFirstRun {
		pod.Since = r.start
	}
	if r.isOver {
		pod.State = stateAfter(c.lastEnd())
	}
	if _, isRemapped := c.env("CUDA_VISIBLE_DEVICES"); !isRemapped {
		pod.GPUs = p.gpusInOrder()
	}
	pod.GPUCount = cmp.Or(pod.GPUCount, len(pod.GPUs)) // as with DRA
	if log, isSaved := p.SavedLogs[p.pod.Name]; isSaved {
		pod.Log, pod.HasLog, pod.IsTail = log.Text, log.Err == nil, log.IsTail
	} else if p.GivenLog != "" {
		pod.Log, pod.HasLog = p.GivenLog+"\n", true
	} else {
		pod.Log, pod.HasLog = p.Logs[Log{p.pod.Namespace, p.pod.Name, c.Name, isPrevious}]
		if pod.IsTail = cluster.IsFullTail(pod.Log); pod.IsTail {
			_, pod.Log, _ = strings.Cut(pod.Log, "\n")
		}
	}
	return pod
}

func stateAfter(ended *corev1.ContainerStateTerminated) ranks.State {
	const sigill, sigbus, sigfpe = 128 + 4, 128 + 7, 128 + 8
	switch {
	case ended.Reason == "OOMKilled", slices.Contains([]int32{sigill, sigbus, sigfpe, exitSegfault}, ended.ExitCode):
		return ranks.Crashed
	case slices.Contains([]int32{0, exitKilled, exitTerminated}, ended.ExitCode):
		return ranks.Stopped
	}
	return ranks.Failed
}

// addresses returns what a peer's error may call the pod.
func (p *podAnalyzer) addresses() []string {
	addresses := []string{p.pod.Status.PodIP, cmp.Or(p.pod.Spec.Hostname, p.pod.Name)}
	for _, ip := range p.pod.Status.PodIPs {
		addresses = append(addresses, ip.IP)
	}
	if p.pod.Spec.HostNetwork {
		addresses = append(addresses, p.pod.Spec.NodeName, p.pod.Status.HostIP)
	}
	return slices.DeleteFunc(addresses, func(address string) bool { return address == "" })
}

// gpusInOrder returns the pod's GPUs as a container numbers them, which is in the node's order.
func (p *podAnalyzer) gpusInOrder() (gpus []ranks.GPU) {
	held := p.heldGPUs()
	slices.SortStableFunc(held, func(a, b api.GPU) int { return cmp.Compare(ptr.Deref(a.Index, 0), ptr.Deref(b.Index, 0)) })
	for _, gpu := range held {
		gpus = append(gpus, ranks.GPU{UUID: gpu.UUID, Activity: activityOf(gpu)})
	}
	return gpus
}

// unsavedLogs says which pods' logs a directory lacks.
func (az *analyzer) unsavedLogs(pods []*corev1.Pod) (unread []string) {
	var missing []string
	for _, pod := range pods {
		if log, isSaved := az.SavedLogs[pod.Name]; log.Err != nil {
			unread = append(unread, pod.Name+".log: "+log.Err.Error())
		} else if !isSaved && az.SavedLogs != nil && pod.Spec.NodeName != "" {
			missing = append(missing, pod.Name+".log")
		}
	}
	if len(missing) > 0 {
		unread = append(unread, show.Some(missing, 3)+": not in the directory of logs")
	}
	return unread
}
