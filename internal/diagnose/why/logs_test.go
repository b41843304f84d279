package why

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// wantOfLogs checks the answer for a container that exited 1 with each log. After the cause, "|" parts words as for want.
func wantOfLogs(t *testing.T, logs map[string]string) {
	t.Helper()
	for log, want := range logs {
		s := newFixture(t)
		s.crashed(1, 1, 5)
		s.logged(log)
		words := strings.Split(want, "|")
		s.want(chat, words[0], words[1:]...)
	}
}

const (
	warn = "w3:88:140 [2] transport/net_ib.cc:2453 NCCL WARN "
	// launcherEnd is what follows any failure under torchrun.
	launcherEnd = `
E0301 08:05:00.120000 1 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 2 (pid: 88) of binary: /usr/bin/python3
Traceback (most recent call last):
  File "/usr/bin/torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
  error_file: <N/A>`
	remoteError = "\n[rank2]: torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed"
)

// The shapes are those of NCCL's src/transport/net_ib, from 2.8 to 2.30.
func TestACompletionIsToldByItsStatusInEveryVersionsWording(t *testing.T) {
	wordings := []string{
		"NET/IB : Got completion with error %d, opcode 12, len 4, vendor err 5",
		"NET/IB : Got completion from peer 10.1.2.3<40112> with error %d, opcode 0, len 12, vendor err 129 (Recv) localGid ::ffff:10.1.2.9 remoteGid ::ffff:10.1.2.3",
		"NET/IB : Got completion from peer 10.1.2.3<40112> with status=%d opcode=4 len=0 vendor err 81 (Send)",
		"NET/IBP: Got completion from peer w4<40112> with status=%d opcode=0 len=0 vendor err 249 (Flush) hca mlx5_4",
		"NET/IB: Got completion from peer fd00::3<40112> with status=IBV_WC_SOME_ERR(%d) opcode=IBV_WC_RECV(128) vendor_err=12 hca ibp24s0",
	}
	for want, statuses := range map[string][]int{
		causeLocalError: {1, 2, 4, 8, 19, 21}, causePathError: {7, 12, 20}, causePeerError: {9, 10, 11, 13}, causeFlushed: {5},
	} {
		for _, status := range statuses {
			for _, wording := range wordings {
				wantOfLogs(t, map[string]string{warn + fmt.Sprintf(wording, status) + remoteError + launcherEnd: "network " + want})
			}
		}
	}
}

func TestEachTransportsErrorsLieHereOnThePathOrWithThePeer(t *testing.T) {
	const (
		local, path, peer = "network " + causeLocalError, "network " + causePathError, "network " + causePeerError
		efa               = warn + "NET/OFI Request 0x7f10 completed with error. RC: "
		status            = warn + "NET/IB: Got completion from peer 10.1.2.3<1> with status="
	)
	wantOfLogs(t, map[string]string{
		status + "4 opcode=0\n" + status + "5 opcode=0\n" + status + "12 opcode=0":                        local + "|nvidia-peermem",
		status + "12 opcode=0\n" + status + "5 opcode=0":                                                  path + "|grep -wF -e 10.1.2.3",
		warn + "NET/IB : mlx5_2:1 async fatal event: local catastrophic error" + remoteError:              local + "|cordon n1",
		warn + "Call to ibv_reg_mr_iova2 failed with error Bad address":                                   local,
		warn + "NET/IB : Got async event : port error\n" + status + "12 opcode=0":                         "network network-port-down|status=12",
		warn + "NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)" + remoteError:                "network network-port-down",
		warn + "NET/IB : mlx5_0:1 Got async error event: port error\nKeyError: 'lr'":                      "application exit-error|network-port-down",
		"Last error:\nCall to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_1:1":        path,
		"Last error:\nCall to ibv_modify_qp failed with error Invalid argument errno 22":                  "application nccl-network",
		"Last error:\nCall to ibv_create_cq failed with error Cannot allocate memory":                     "application locked-memory-limit|IPC_LOCK",
		"ib_mlx5_log.c:179  Transport retry count exceeded on mlx5_3:1/RoCE (synd 0x15)":                  path,
		efa + "113. Error: 15 (Unreachable remote - never received a response). Completed length: 0":      path + "|security group",
		efa + "5. Error: 13 (Unresponsive receiver). Completed length: 0":                                 path,
		efa + "5. Error: 10 (Receiver not ready). Completed length: 0":                                    peer,
		efa + "5. Error: 8 (Receiver connection aborted)":                                                 peer,
		"libfabric:9:1::efa:mr:efa_mr_reg_impl():850<warn> Unable to register MR: Bad address":            local,
		"libfabric:9:1::efa:mr:efa_mr_reg_impl():850<warn> Unable to register MR: Cannot allocate memory": "application locked-memory-limit",
		warn + "NET/OFI Couldn't open CQ. RC: -12, ERROR: Cannot allocate memory":                         "application locked-memory-limit|hugepages",
		"OSError: [Errno 12] Cannot allocate memory":                                                      "application exit-error",
		"ibrc.cpp:400: non-zero status: 110 ibv_modify_qp failed\nep_connect failed":                      path,
		"transport.cpp:287: Unable to initialize any transports. returning error.":                        "application nccl-network|NVSHMEM",
		efa + "21. Error: unknown error. Completed length: 0":                                             path,
		efa + "103. Error: 4124 (Unresponsive receiver (connection previously established) My EFA addr)":  peer,
		efa + "107. Error: 9 (Bad queue pair (QP) number (QP does not exist or is in error state))":       peer,
		efa + "22. Error: 2 (Internal queue pair error (local))":                                          local,
		"libfabric:9:1::efa:cq:efa_rdm_txe_handle_error():7<warn> err: 22, message: Invalid local key":    local,
		warn + "NET/OFI aws-ofi-nccl initialization failed\nncclInvalidUsage: bad use":                    "application nccl-network",
		warn + "NET/OFI aws-ofi-nccl initialization failed\nKeyError: 'lr'":                               "application exit-error",
		warn + "socketStartConnect: Connect to 172.17.0.1<5001> failed : No route to host" + remoteError:  path + "|NCCL_SOCKET_IFNAME|172.17.0.1",
		"socketPollConnect: connect returned Connection timed out, exceeded error retry count (35)":       path,
		warn + "Net : Connect to 10.0.0.2<44> failed : Network is unreachable":                            path,
		"RuntimeError: [gloo/transport/tcp/pair.cc:799] connect [10.0.0.2]:12: No route to host":          path,
		"Last error:\nsocketProgress: Connection closed by remote peer w4<5001>":                          "application nccl-peer-lost|grep -wF -e w4",
		"ncclOsSocketProgressOpt: Call to recv from 10.0.0.2<9> failed : Connection reset by peer":        "application nccl-peer-lost",
		"w3:88:1 [2] NCCL INFO Call to connect returned No route to host, retrying\nKeyError: 'lr'":       "application exit-error",
		"requests.ConnectionError: [Errno 113] No route to host":                                          "application exit-error|!network-",
	})
}

func TestTheFabricAndSharedMemoryAreKnownInEachWording(t *testing.T) {
	const small, systemError = "application shm-too-small", "ncclSystemError: System call failed.\nLast error:\n"
	wantOfLogs(t, map[string]string{
		"cudaGetDeviceCount returned 802\nResult = FAIL":                                                                                  "hardware fabric-not-ready|Fabric Manager",
		"[rank1]: RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error":                            "hardware nvlink-access-error|!exit-error",
		"[08:00:01 W 9 9] store_runner.cc:83: System memory request exceeds memory available in /dev/shm.\nRuntimeError: the raylet died": small,
		"Internal: Failed to increase the shared memory pool size for key 'region_2' to 134217728 bytes.":                                 small,
		"cupy.CUDARuntimeError: cudaErrorSystemNotReady":                                                                                  "hardware fabric-not-ready",
		"w:1:1 [0] transport/nvls.cc:244 NCCL WARN Cuda failure 1 'invalid argument'\nncclUnhandledCudaError":                             "hardware fabric-error|NCCL_NVLS_ENABLE=0",
		"w:1:1 [0] transport/nvls.cc:158 NCCL WARN Cuda failure 2 'out of memory'":                                                        "application cuda-out-of-memory",
		warn + "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 64 : CUDA error 1 'invalid argument'":                         "hardware fabric-error",

		systemError + "MNNVL (cliqueSize 8) is available but not supported on this system. Check the IMEX configuration.":       "hardware imex-not-ready|nvidia-imex-ctl",
		systemError + "MNNVL (cliqueSize 8) is available but not working on this system. Check the IMEX channel configuration.": "device-plugin imex-channel-missing|ComputeDomain",
		"w:1:1 [0] transport/p2p.cc:275 NCCL WARN Cuda failure 800 'operation not permitted'":                                   "hardware imex-not-ready",

		warn + "Error while creating shared memory segment nccl-shm-recv-1f-0-1-0 (size 9637888)":                         small,
		systemError + "Error while creating shared memory segment /dev/shm/nccl-aB3 (size 5767520), error: No space (28)": small,
		systemError + "Error: failed to extend /dev/shm/nccl-aB3 to 4194660 bytes":                                        small,
		warn + "Error: failed to create shared memory file 0x7f, error No space left on device (28)":                      small,
		"OSError: [Errno 28] No space left on device: '/dev/shm/psm_41'":                                                  small,
		systemError + "Error while attaching to shared memory segment /dev/shm/nccl-aB3 (size 4096)":                      "application shm-not-shared",
		"[w3:88 :0:88] Caught signal 7 (Bus error: nonexistent physical address)" + remoteError:                           "application bus-error|medium: Memory",
		"OSError: [Errno 28] No space left on device: '/data/out'":                                                        "application exit-error",
	})
}

func TestAKillForMemoryIsKnownWhoeverKilled(t *testing.T) {
	const framework, kernel = "application framework-memory-kill|!Host memory:", "application worker-killed|!Host memory:"
	wantOfLogs(t, map[string]string{
		"ray.exceptions.OutOfMemoryError: 2 worker(s) were killed due to the node running low on memory." + remoteError:                                                             framework,
		"(raylet) node_manager.cc:3041: 4 Workers (tasks / actors) killed due to memory pressure (OOM)\nActorDiedError":                                                             framework,
		"RayOutOfMemoryError: More than 95% of the memory on node w3 is used":                                                                                                       framework,
		"distributed.nanny.memory - WARNING - Worker tcp://10.0.0.2:4 (pid=9) exceeded 95% memory budget. Restarting...\ndistributed.scheduler.KilledWorker: Attempted to run task": framework,
		"WARNING - Worker exceeded 95% memory budget. Restarting\nKeyError: 'lr'":                                                                                                   "application exit-error",
		remoteError + strings.Replace(launcherEnd, "exitcode: 1", "exitcode: -9", 1):                                                                                                kernel,
		"[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9":                                                                                kernel,
		"RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.":                                                                                                     kernel,
		strings.Replace(launcherEnd, "exitcode: 1", "exitcode: -11", 1):                                                                                                             "application segfault",
	})
	for _, log := range []string{
		`RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":844, please report a bug to PyTorch.`,
		"CUDA out of memory. GPU 0 has a total capacity of 9.50 GiB of which 12.00 MiB is free. Including non-PyTorch memory, this process has 9.40 GiB memory in use.",
	} {
		s := newFixture(t)
		s.spec().Resources.Limits = corev1.ResourceList{"nvidia.com/mig-1g.10gb": resource.MustParse("1")}
		s.crashed(1, 1, 5)
		s.logged(log)
		s.want(chat, "application cuda-out-of-memory", "MIG instance, 1g.10gb", "larger MIG profile")
	}
}

func TestTheCauseOutranksTheTracebackThatFollowsIt(t *testing.T) {
	frames := strings.Repeat("(Worker pid=7) ERROR   File \"/app/run.py\", line 4, in step\n(Worker pid=7) ERROR     out = f(x)\n(Worker pid=7) ERROR           ^^^^\nframe #3: c10::Error + 0x57\n", tailOfCrash)
	const notReady = "UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized\n"
	wantOfLogs(t, map[string]string{
		notReady + "RuntimeError: No CUDA GPUs are available": "hardware fabric-not-ready|Then its log says",
		notReady + "AssertionError: this script needs a GPU":  "hardware fabric-not-ready",
		notReady + "KeyError: 'lr'":                           "application exit-error|fabric-not-ready",
		"UserWarning: The NVIDIA driver on your system is too old\nValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!": "application driver-too-old",
		"E failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\nRuntimeError: Unable to initialize backend 'cuda'":                      "kubelet driver-mismatch",
		"CUDA error: uncorrectable ECC error encountered\n" + frames + "RuntimeError: Engine core initialization failed.":                    "hardware gpu-error-in-log",
		"[rank5]: KeyError: 'lr'" + remoteError + launcherEnd:                                                                                "application exit-error|KeyError|nccl-peer-lost",
		"ValueError: no such split: dev" + launcherEnd:                                                                                       "application exit-error|no such split|!ChildFailedError",
		"TypeError: bad dtype\n" + frames + "RuntimeError: Engine core initialization failed. See root cause above.":                         "application exit-error|bad dtype",
		remoteError + "\n[rank5]: KeyError: 'lr'":                                                                                            "application nccl-peer-lost",
		"Traceback:\n  File \"a.py\", line 2, in f\n    assert ok, \"CUDA out of memory\" + x\nNameError: name 'x' is not defined":           "application exit-error|NameError",
		"  File \"a.py\", line 2, in f": "application exit-error",
	})
}

func TestTroubleOfTheNodeIsNotPutDownToTheApplication(t *testing.T) {
	const systemError = "\nncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error." + launcherEnd
	wantOfLogs(t, map[string]string{
		warn + "nvmlInit_v2() failed: Unknown Error" + systemError:                                                       "kubelet device-access-lost",
		warn + "nvmlDeviceGetHandleByIndex(5) failed: Unknown Error" + systemError:                                       "hardware gpu-not-answering|why node/n1",
		"pynvml.NVMLError_Unknown: Unknown Error":                                                                        "hardware gpu-not-answering|lost its access",
		warn + "P2P is disabled between NVLINK connected GPUs 6 and 1." + systemError:                                    "hardware nvlink-access-error",
		warn + "NET/IB : mlx5_1:1 async fatal event on QP (0x5a): local access violation work queue error" + systemError: "network " + causeLocalError,
		"RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 805: MPS client failed to connect":              "device-plugin mps-unavailable",
		"RuntimeError: CUDA error: MPS server is not ready to accept new MPS client requests":                            "device-plugin mps-unavailable",
		"RuntimeError: CUDA error: device doesn't have valid Grid license":                                               "kubelet gpu-unlicensed",
	})
}

func TestOtherFrameworksWordsAreKnownToo(t *testing.T) {
	wantOfLogs(t, map[string]string{
		"RuntimeError: Triton Error [CUDA]: out of memory":                                                        "application cuda-out-of-memory",
		"cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes":                                 "application cuda-out-of-memory",
		"OutOfResources: out of resource: shared memory, Required: 131072":                                        "application exit-error",
		"RuntimeError: FlashAttention only supports Ampere GPUs or newer.":                                        "application gpu-architecture-mismatch",
		"ImportError: libtorch_cuda.so: undefined symbol: ncclCommSplit":                                          "application cuda-library-mismatch",
		"ImportError: _ext.so: undefined symbol: PyFloat_Type":                                                    "application exit-error",
		"XlaRuntimeError: INTERNAL: NCCL operation ncclGroupEnd() failed: internal problem":                       "application nccl-error",
		"Terminating process because the JAX distributed service detected fatal errors.":                          "application nccl-peer-lost",
		"[Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds":                                          "application nccl-timeout",
		"DeepEP timeout check failed: rank = 2\nCUDA error: unspecified launch failure":                           "application nccl-timeout",
		"DistNetworkError: The server socket has failed to listen on any local network address. name: EADDRINUSE": "application rendezvous-port-taken",
	})
}
