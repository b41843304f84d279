package why

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestKnownErrorsInALogAreNamed(t *testing.T) {
	for log, want := range map[string]string{
		"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB of which 1.20 GiB is free. Including non-PyTorch memory, this process has 77.90 GiB memory in use.":                                                           "application cuda-out-of-memory",
		"CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacty of 22.19 GiB of which 96.50 MiB is free. Process 4101 has 22.09 GiB memory in use. Of the allocated memory 18.00 GiB is allocated by PyTorch, and 3.50 GiB is reserved by PyTorch but unallocated.": "application cuda-out-of-memory",
		"CUDA out of memory. Tried to allocate 64.00 MiB (GPU 0; 23.69 GiB total capacity; 5.10 GiB already allocated; 31.00 MiB free; 5.25 GiB reserved in total by PyTorch)":                                                                                                         "application gpu-memory-taken",
		"CUDA out of memory. GPU 0 has a total capacity of 39.39 GiB of which 0 bytes is free. Including non-PyTorch memory, this process has 900.00 MiB memory in use.":                                                                                                               "application gpu-memory-taken",
		"ValueError: No available memory for the cache blocks.":                                                                         "application cuda-out-of-memory",
		"cudaSetDevice: CUDA driver version is insufficient for CUDA runtime version":                                                   "kubelet runtime-class-missing",
		"RuntimeError: Found no NVIDIA driver on your system.":                                                                          "kubelet runtime-class-missing",
		"RuntimeError: The NVIDIA driver on your system is too old (found version 11040).":                                              "application driver-too-old",
		"step 900\nFailed to initialize NVML: Unknown Error":                                                                            "kubelet device-access-lost",
		"Failed to initialize NVML: Driver/library version mismatch":                                                                    "kubelet driver-mismatch",
		"Error 802: system not yet initialized":                                                                                         "hardware fabric-not-ready",
		"RuntimeError: CUDA error: uncorrectable ECC error encountered":                                                                 "hardware gpu-error-in-log",
		"RuntimeError: CUDA error: an illegal memory access was encountered":                                                            "application cuda-kernel-error",
		"RuntimeError: CUDA error: unspecified launch failure":                                                                          "application cuda-error",
		"RuntimeError: CUDA error: no kernel image is available for execution on the device":                                            "application gpu-architecture-mismatch",
		"RuntimeError: CUDA error: invalid device ordinal":                                                                              "application too-few-gpus",
		"RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable":                                                   "application gpu-busy",
		"ImportError: libcudnn.so.9: cannot open shared object file":                                                                    "application cuda-library-missing",
		"w0:7:91 [1] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-Qx to 9637892 bytes\nncclSystemError":          "application shm-too-small",
		"w0:7 [0] shm.h:31 NCCL WARN Call to posix_fallocate failed : No space left on device\nbye":                                     "application shm-too-small",
		"DataLoader worker (pid 41) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory.": "application shm-too-small",
		"w0:7 [0] NCCL WARN Bootstrap : no socket interface found":                                                                      "application nccl-network",
		"ncclRemoteError: A call failed possibly due to a network error":                                                                "application nccl-peer-lost",
		"[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)":                                                     "application nccl-timeout",
		"ncclInternalError: Internal check failed.":                                                                                     "application nccl-error",
		"exec /usr/bin/python3: exec format error":                                                                                      "application wrong-platform",
		"\x1b[31mCUDA \x1b[1mout of memory\x1b[0m\r\n":                                                                                  "application cuda-out-of-memory",

		// A cause beats the symptom that follows it.
		"CUDA error: out of memory\nNCCL error in: ProcessGroupNCCL.cpp\nChildFailedError": "application cuda-out-of-memory",
		// What the process got over is not what it died of.
		"WARNING: CUDA out of memory, halving the batch\nKeyError: 'lr'":        "application exit-error",
		"CUDA out of memory\n" + strings.Repeat("step\n", tailOfCrash) + "oops": "application exit-error",
		"NCCL INFO Connected all rings\nMemoryError: out of memory":             "application exit-error",
	} {
		s := newFixture(t)
		s.crashed(1, 1, 5)
		s.logged(log)
		s.want(chat, want)
	}
}

func TestEachExitCodeHasItsMeaning(t *testing.T) {
	for code, want := range map[int32]string{
		0: "application exited-zero", 1: "application exit-error", 42: "application exit-error",
		126: "application not-executable", 127: "application command-not-found", 132: "application illegal-instruction",
		134: "application aborted", 135: "application bus-error", 137: "kubelet killed", 139: "application segfault", 143: "kubelet terminated",
	} {
		s := newFixture(t)
		s.crashed(code, 1, 5)
		s.want(chat, want, "--previous")
	}
}

func TestRuntimeErrorsAreNamedWhereverTheKubeletPutsThem(t *testing.T) {
	const hook = "OCI runtime create failed: error running hook #0: exit status 1, stderr: nvidia-container-cli: "
	for message, want := range map[string]string{
		`failed to get sandbox runtime: no runtime for "nvidia-cdi" is configured`:                              "kubelet runtime-not-configured",
		"CDI device injection failed: unresolvable CDI devices k8s.device-plugin.nvidia.com/gpu=3":              "kubelet cdi-device-unresolved",
		hook + "device error: " + uuid(7) + ": unknown device":                                                  "device-plugin assigned-gpu-missing",
		hook + "initialization error: nvml error: driver/library version mismatch":                              "kubelet driver-mismatch",
		hook + "initialization error: nvml error: driver not loaded":                                            "kubelet driver-not-loaded",
		hook + "detection error: nvml error: gpu is lost":                                                       "hardware gpu-lost",
		hook + "requirement error: unsatisfied condition: cuda>=12.8":                                           "application driver-too-old",
		hook + "ldcache error: process /sbin/ldconfig failed":                                                   "kubelet nvidia-runtime-error",
		"endpoint not found in cache for a registered resource: nvidia.com/gpu":                                 "device-plugin device-plugin-down",
		`exec: "nvidia-smi": executable file not found in $PATH`:                                                "kubelet runtime-class-missing",
		`exec: "./serve": permission denied`:                                                                    "application not-executable",
		`CDI device injection failed: failed to stat CDI host device "/dev/nvidia5": no such file or directory`: "kubelet driver-file-missing",
		`error mounting "/usr/lib64/libcuda.so.550.90.07" to rootfs: no such file or directory`:                 "kubelet driver-file-missing",
		hook + "mount error: stat failed: /dev/nvidia-caps-imex-channels/channel0: no such file or directory":   "device-plugin imex-channel-missing",
		"container init was OOM-killed (memory limit too low?)":                                                 "application host-out-of-memory",
		"something new": "kubelet start-failed",
	} {
		for _, put := range []func(*fixture){
			func(s *fixture) { s.waits("CreateContainerError", message) },
			func(s *fixture) { s.waits("ContainerCreating", "").event(1, "FailedCreatePodSandBox", message) },
			func(s *fixture) {
				ended := s.crashed(128, 1, 1)
				ended.Reason, ended.Message = "StartError", message
			},
		} {
			s := newFixture(t)
			put(s)
			s.want(chat, want)
		}
	}
}

func TestPullErrorsAreToldApartAlsoInBackOff(t *testing.T) {
	for message, want := range map[string]string{
		"rpc error: code = NotFound desc = example.com/chat:1: not found":                      "kubelet image-not-found",
		"failed to fetch anonymous token: unexpected status: 401 Unauthorized":                 "kubelet image-unauthorized",
		"pull access denied, repository does not exist or may require authorization":           "kubelet image-unauthorized",
		"429 Too Many Requests - Server message: toomanyrequests: You have reached your limit": "kubelet image-rate-limited",
		"no match for platform in manifest: not found":                                         "application wrong-platform",
		"failed to extract layer: no space left on device":                                     "kubelet image-disk-full",
		"dial tcp: lookup example.com: no such host":                                           "kubelet image-pull-failed",
	} {
		s := newFixture(t)
		s.waits("ErrImagePull", message)
		s.want(chat, want)
		s.waits("ImagePullBackOff", `Back-off pulling image "example.com/chat:1"`).event(1, "Failed", `Failed to pull image "example.com/chat:1": `+message)
		s.want(chat, want)
	}
}

func TestAPodThatTheKubeletRefusedOrStoppedIsExplainedByItsStatus(t *testing.T) {
	const admission, allocate = "UnexpectedAdmissionError", "Pod was rejected: Allocate failed due to "
	for _, status := range []struct{ reason, message, want string }{
		{"", "Pod Allocate failed due to device plugin GetPreferredAllocation rpc failed with err: device 1: GPU is lost, which is unexpected", "hardware gpu-lost"},
		{admission, allocate + "no healthy devices present; cannot allocate unhealthy devices nvidia.com/mig-2g.10gb", "device-plugin no-healthy-gpu"},
		{admission, allocate + "cannot allocate unregistered device nvidia.com/gpu", "device-plugin device-plugin-down"},
		{admission, allocate + "requested number of devices unavailable for nvidia.com/gpu. Requested: 2, Available: 1", "device-plugin no-free-gpu"},
		{admission, allocate + "rpc error: code = Unavailable desc = transport is closing", "device-plugin allocation-failed"},
		{admission, allocate + "not enough cpus available to satisfy request", "kubelet rejected"},
		{"OutOfnvidia.com/gpu", "", "device-plugin no-free-gpu"},
		{"OutOfmemory", "", "kubelet rejected"},
		{"TopologyAffinityError", "Resources cannot be allocated with Topology locality", "kubelet topology-affinity"},
		{"", "The node was low on resource: ephemeral-storage. Container main was using 80Gi, request is 0.", "kubelet evicted-node-pressure"},
		{"Evicted", "Pod was rejected: The node had condition: [DiskPressure].", "kubelet evicted-node-pressure"},
		{"Evicted", `Usage of EmptyDir volume "cache" exceeds the limit "1Gi".`, "kubelet evicted-storage-limit"},
		{"Preempting", "Preempted in order to admit critical pod", "scheduler preempted"},
		{"Terminated", "Pod was terminated in response to imminent node shutdown.", "kubelet node-shutdown"},
		{"DeadlineExceeded", "", "kubelet deadline-exceeded"},
		{"Unheard", "of", "unknown"},
	} {
		s := newFixture(t)
		s.refused(status.reason, status.message)
		s.want(chat, status.want)

		// The exit that follows is no second cause.
		s = newFixture(t)
		s.finished(137, 5)
		s.Status.Reason, s.Status.Message = status.reason, status.message
		if status.want != "unknown" {
			s.want(chat, status.want, "!SIGKILL")
		}
	}
}

func TestNamesFromAFileAreQuotedInCommands(t *testing.T) {
	s := newFixture(t)
	s.Name, s.Spec.NodeName = "a;reboot", "$(reboot)\nreboot"
	s.Status.Phase, s.Status.Reason = corev1.PodFailed, "NodeShutdown"
	s.want(Target{}, "kubelet node-shutdown", `node/'$(reboot)\\x0areboot'`)
}

func BenchmarkReadingALog(b *testing.B) {
	const line = "trainer-0:412:530 [3] NCCL INFO Channel 07/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA comm 0x55d0c8e2b1a0 nRanks 64 cudaDev 3\n"
	p := newAnalyzer(&Facts{}).forPod(&corev1.Pod{})
	for b.Loop() {
		p.logFindings(p.mainContainer(), strings.Repeat(line, tailOfCrash), false)
	}
}
