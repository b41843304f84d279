package why

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	seeHistory  = "kubectl gpuwitness history --node {node}"
	seePlugin   = "kubectl get pods -A -o wide --field-selector spec.nodeName={node} | grep -E 'nvidia|device-plugin'"
	askTheNode  = "kubectl gpuwitness why node/{node}"
	scanTheNode = "# On the node, read the kernel log: dmesg | gpuwitness scan -"
)

const (
	lostGPU = `GPU is lost|GPU_?IS_?LOST|fallen off the bus|Unable to determine the device handle for GPU|GPU requires reset`
	hangUp  = `(Connection (reset|closed) by (remote )?peer|Connection refused|Broken pipe)`
)

// The diagnoses that the code refers to. The rest are in the tables.
var (
	gpuErrorInLog = diagnosis{model.LayerHardware, "gpu-error-in-log", "logged an error that only a faulty GPU or link gives, on node {node}.", []string{
		seeHistory,
		"# Confirm it on the node: dmesg | gpuwitness scan -",
		"kubectl cordon {node}",
		move,
		"{replace}",
	}}
	noDevice = diagnosis{model.LayerKubelet, "gpu-not-visible", "has a GPU of node {node}, but CUDA cannot find it: the NVIDIA container runtime did not put it in the container, or the driver is down.", []string{
		"# On the node, check that nvidia-smi answers and that the container toolkit is configured.",
		seePlugin,
	}}
	driverTooOld = diagnosis{model.LayerApplication, "driver-too-old", "has an image whose CUDA is newer than the driver of node {node} supports.", []string{
		"kubectl get node {node} -L nvidia.com/cuda.driver-version.full -L nvidia.com/cuda.runtime-version.full",
		"# Use an image built for that CUDA version or an older one, or upgrade the driver.",
	}}
	driverMismatch = diagnosis{model.LayerKubelet, "driver-mismatch", "cannot use the GPU: the NVIDIA kernel module on node {node} and the driver's libraries are of different versions.", []string{
		"# If nvidia-smi fails on the node too, the driver was upgraded under the loaded module: drain and reboot the node.",
		"# If it works there, the image has a libcuda or libnvidia-ml of its own, or its cuda-compat does not suit the GPU: remove it.",
	}}
	cudaOOM = diagnosis{model.LayerApplication, "cuda-out-of-memory", "ran out of GPU memory, not of host memory.", []string{
		"# Use a smaller batch, context or model, or a GPU with more memory. Raising the pod's memory limit will not help.",
		"{logs}",
	}}
	cudaKernel = diagnosis{model.LayerApplication, "cuda-kernel-error", "had a GPU kernel fail, which is nearly always a bug in the application.", []string{
		"# To find the kernel at fault, run it with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer.",
		"# If it happens on one GPU only, suspect that GPU:",
		seeHistory,
	}}
	cudaError = diagnosis{model.LayerApplication, "cuda-error", "logged a CUDA error that does not say whether the code or the GPU is at fault.", []string{
		"{logs}", seeHistory,
	}}
	deviceBusy = diagnosis{model.LayerApplication, "gpu-busy", "cannot open its GPU: another process has it in exclusive mode, or the GPU is faulty and awaits a reset.", []string{
		"# On node {node}: nvidia-smi --query-gpu=index,compute_mode --format=csv",
		"# If the mode is Default, no other process is to blame, so suspect the GPU:",
		askTheNode, scanTheNode,
	}}
	fabricNotReady = diagnosis{model.LayerHardware, "fabric-not-ready", "cannot use its GPU because the NVLink fabric of node {node} is not up: Fabric Manager is not running there, or has not finished.", checkFabric}
	nvlsFailed     = diagnosis{model.LayerHardware, "fabric-error", "could not set up NVLink SHARP (NVLS), which points to Fabric Manager or the NVSwitches of node {node}.", slices.Concat(checkFabric, []string{
		"# If Fabric Manager was restarted, the GPUs need a reset too. Until then, NCCL_NVLS_ENABLE=0 lets jobs run, more slowly.",
	})}
	checkFabric = []string{
		"# On the node, check that Fabric Manager runs, and has the driver's version: systemctl status nvidia-fabricmanager",
		"# With the GPU Operator, it runs in the driver's pod. `nvidia-smi -q` should give each GPU's fabric state as Completed.",
		askTheNode,
	}
	peerMemory = diagnosis{model.LayerHardware, "nvlink-access-error", "could not reach another GPU's memory over NVLink: a link, a switch or that GPU is at fault, unless the process that owned the memory ended first.", slices.Concat([]string{
		askTheNode, scanTheNode,
	}, askTheWorkload)}
	workerKilled = diagnosis{model.LayerApplication, "worker-killed", "lost a worker process to SIGKILL, which mostly means that the kernel killed it for lack of host memory.", []string{
		"# The kernel logs every OOM kill; on node {node}: dmesg -T | grep -i 'killed process'",
		"# If it is there, raise resources.limits.memory of container {container}, or use fewer workers.",
	}}
	frameworkOOM = diagnosis{model.LayerApplication, "framework-memory-kill", "lost a worker to its own framework's memory monitor, which kills before the kernel would. It is short of host memory, not of GPU memory.", []string{
		"# Raise resources.limits.memory of container {container}, or run fewer tasks at once. The log names the threshold and the node.",
		"{logs}",
	}}
	rankFailed  = diagnosis{model.LayerApplication, "exit-error", "had one rank fail with an exception of its own. The errors of its other ranks only followed.", []string{"{logs}"}}
	ncclNetwork = diagnosis{model.LayerApplication, "nccl-network", "cannot set up NCCL's network.", []string{
		"# Check NCCL_SOCKET_IFNAME and NCCL_IB_HCA. For RDMA or EFA, the pod needs the device as a resource, and the capability IPC_LOCK.",
	}}
	ncclPeerLost = diagnosis{model.LayerApplication, "nccl-peer-lost", "lost its connection to another rank. That rank probably failed first, and this one only followed.", askTheWorkload}
	ncclTimeout  = diagnosis{model.LayerApplication, "nccl-timeout", "gave up waiting for the other ranks: one of them hung, died or never started.", askTheWorkload}
	ncclError    = diagnosis{model.LayerApplication, "nccl-error", "failed in NCCL.", append([]string{"# Run it with NCCL_DEBUG=INFO, and read the first WARN."}, askTheWorkload...)}

	askTheWorkload = []string{
		"# Ask about the whole workload, to find the pod that failed first:", "kubectl gpuwitness why -n {ns} {workload}",
		"# The rank whose log ends first, or ends differently, is the suspect. With NCCL_DEBUG=WARN, the logs tell a network's error from a peer's.",
		"{logs}",
	}

	noIMEXChannel = signature{anyOf(`Check the IMEX channel configuration`, `nvidia-caps-imex-channels.*(no such file|not found|not exist|denied)`), diagnosis{
		model.LayerDevicePlugin, "imex-channel-missing", "cannot use NVLink between nodes, because it was given no IMEX channel.", []string{
			"# With NVIDIA's DRA driver, the pod must claim the channel of a ComputeDomain:",
			"kubectl -n {ns} get computedomains.resource.nvidia.com,resourceclaimtemplates",
			"# Without it, check /dev/nvidia-caps-imex-channels in the container. " + withoutMNNVL,
		},
	}}
	lostDevice = signature{anyOf(`Failed to initialize NVML: Unknown Error`, `nvmlInit\w*(\(\))? failed:? Unknown Error`), diagnosis{
		model.LayerKubelet, "device-access-lost", "lost access to its GPU while it ran, as after a systemd reload on the node. The GPU itself is probably fine.", []string{
			"# A new container has access again.",
			"{replace}",
			"# To prevent it, have the runtime on node {node} inject GPUs through CDI.",
		},
	}}
	mismatchWords = anyOf(`driver/library version mismatch`, `unsupported display driver / cuda driver combination`,
		`SYSTEM_DRIVER_MISMATCH`, `forward compatibility was attempted on non supported HW`, `NVML_?ERROR_LIB_?RM_?VERSION_?MISMATCH`)
)

// logSignatures has causes before the symptoms that they bring about.
var logSignatures = slices.Concat(deviceErrors, memoryErrors, setupErrors, localErrors, cudaErrors, workerDeaths, remoteErrors, ncclErrors)

var deviceErrors = []signature{
	{anyOf(lostGPU, `uncorrectable (ECC|NVLink) error`, `ECC_?UNCORRECTABLE`, `NVLINK_?UNCORRECTABLE`), gpuErrorInLog},
	{mismatchWords, driverMismatch},
	lostDevice,
	{anyOf(`nvmlDeviceGetHandleBy.* failed:? Unknown Error`, `NVMLError_Unknown`), diagnosis{
		notAnswering.layer, notAnswering.cause, "got no answer from the driver about a GPU of node {node}: that GPU has failed, or the container has lost its access to it.", []string{
			askTheNode, scanTheNode, "# If nvidia-smi lists every GPU on the node, a new container has access again.", "{replace}",
		},
	}},
	{anyOf(`P2P is disabled between NVLINK connected GPUs`), diagnosis{
		peerMemory.layer, peerMemory.cause, "found that two GPUs of node {node} cannot reach each other, although NVLink joins them.", slices.Concat([]string{scanTheNode}, checkFabric),
	}},
	{anyOf(`MPS client failed to connect`, `MPS server is not ready`, `between the MPS server and the MPS client failed`, `(CUDA_ERROR_|cudaError)MPS_?(CONNECTION|SERVER|RPC)`), diagnosis{
		model.LayerDevicePlugin, causeMPSUnavailable, "cannot use its shared GPU, because the MPS server of node {node} is down, or is recovering from a client's fault.", []string{
			askTheNode, "# Read the log of the MPS control daemon on that node.", seePlugin,
		},
	}},
	{anyOf(`doesn't have valid Grid license`, `DEVICE_?NOT_?LICENSED`), diagnosis{
		model.LayerKubelet, "gpu-unlicensed", "cannot use its virtual GPU, because node {node} has no licence for it.", []string{
			"# On the node, `nvidia-smi -q` gives the licence's state. Check that nvidia-gridd runs, and reaches the licence server.",
		},
	}},
	{anyOf(`system not yet initialized`, `SYSTEM_?NOT_?READY`).or(after(`\b(error|code|returned|result)[ :=(]{1,3}802\b`, `cuInit`, `cudaGetDeviceCount`, `CUDA error`)), fabricNotReady},
	{anyOf(`Failed to bind NVLink SHARP`, `error in the Fabric Manager or NVSwitches`), nvlsFailed},
	noIMEXChannel,
	{anyOf(`Check the IMEX configuration`, `cuMemImportFromShareableHandle.*(not permitted|NOT_PERMITTED|not ready|NOT_READY)`, `p2p\.cc:\d+.*Cuda failure (800 )?'operation not permitted`), diagnosis{
		model.LayerHardware, "imex-not-ready", "cannot use NVLink between nodes: the IMEX daemon of node {node} is down, or not connected to those of its peers.", []string{
			"# On the node, or in the ComputeDomain's daemon pod there, every peer should be READY: nvidia-imex-ctl -N",
			"kubectl -n {ns} describe computedomains.resource.nvidia.com",
			"# " + withoutMNNVL,
		},
	}},
}

const causeShmTooSmall, causeMPSUnavailable = "shm-too-small", "mps-unavailable"

const withoutMNNVL = "Meanwhile, NCCL_MNNVL_ENABLE=0 makes NCCL use the network."

var memoryErrors = []signature{
	{anyOf(`CUDA (error:? |failure:? \d* ?)?'?out of memory`, `CUDA_ERROR_OUT_OF_MEMORY`, `cudaErrorMemoryAllocation`, `cudaMalloc\w* failed:? out of memory`, `CU(BLAS|DNN)_STATUS_ALLOC_FAILED`, `OOM when allocating tensor.*GPU`, `RESOURCE_EXHAUSTED: Out of memory`,
		`Triton Error \[CUDA\]: out of memory`, `cupy\.cuda\.memory\.OutOfMemoryError`, `cudaGetDeviceCount.*Error 2: out of memory`,
		`BFCArena::AllocateRawInternal.*Failed to allocate`, `\[TRT\].*Error Code 2: OutOfMemory`, `increase --mem-fraction-static`,
		`No available memory for the cache blocks`, `Free memory on device .* is less than desired`, `larger than the (available KV cache memory|maximum number of tokens that can be stored in KV cache)`,
		// PyTorch asks NVML who holds the memory before it says that it ran out. On MIG that is refused, and only this is left.
		`NVML_SUCCESS == (r|.*nvmlDeviceGet.*) INTERNAL ASSERT FAILED.*CUDACachingAllocator`), cudaOOM},
	{anyOf(`nvls\.cc:\d+.*Cuda failure`), nvlsFailed},
	{anyOf(`killed due to (the node running low on memory|memory pressure)`, `RayOutOfMemoryError`, `ray\.exceptions\.OutOfMemoryError`, `System memory low at node`,
		`exceeded \d+% memory budget`, `killed .*for exceeding (physical )?memory limits`), frameworkOOM},
	{anyOf(`posix_fallocate failed`, `failed to extend /dev/shm`, `Error while creating shared memory segment`, `failed to create shared memory file.*No space left`,
		`/dev/shm.*No space left`, `No space left.*/dev/shm`, `insufficient (space|memory).*/dev/shm`, `enough (free )?(space|memory).*/dev/shm`,
		`exceeds memory available in /dev/shm`, `Failed to increase the shared memory pool size`,
		`insufficient shared memory`, `out of shared memory`, `unable to (write to file|allocate shared memory).*(</torch_|shm)`), diagnosis{
		model.LayerApplication, causeShmTooSmall, "ran out of shared memory: its /dev/shm is too small.", []string{shmFix},
	}},
	{after(`Cannot allocate memory`, `ibv_(reg|create)_`, `NET/OFI`, `Libfabric error`, `Unable to register MR`, `fi_(mr_reg|enable)`).
		or(anyOf(`Unable to write to EQ.*\(-12\)`)), diagnosis{
		model.LayerApplication, "locked-memory-limit", "could not pin memory for RDMA or EFA, which mostly means that its limit on locked memory is too low.", []string{
			"# Add the capability IPC_LOCK to container {container}, or set LimitMEMLOCK=infinity for the container runtime on node {node}.",
			"# For EFA, also request hugepages-2Mi. `ulimit -l` in the container shows the limit.",
		},
	}},
	{anyOf(`Error while attaching to shared memory segment`, `failed to open shared memory file`, `Call to shm_open failed`), diagnosis{
		model.LayerApplication, "shm-not-shared", "could not open another rank's file in /dev/shm: the two are on one node but do not share that directory, or that rank has died.", []string{
			"# Give ranks that share a node and its host name one /dev/shm, or set NCCL_SHM_DISABLE=1.", "{logs}",
		},
	}},
}

var setupErrors = []signature{
	{anyOf(`driver on your system is too old`, `driver version is insufficient`, `INSUFFICIENT_?DRIVER`, `PTX was compiled with an unsupported toolchain`), driverTooOld},
	{anyOf(`no CUDA-capable device`, `CUDA_ERROR_NO_DEVICE`, `cudaErrorNoDevice`, `No CUDA GPUs are available`, `Found no NVIDIA driver`, `NVIDIA Driver was not detected`, `lib(cuda|nvidia-ml)\.so[.\d]*: cannot open`, `nvidia-smi"?: (command |executable file )?not found`,
		`NVML Shared Library Not Found`, `couldn't find libnvidia-ml`, `couldn't communicate with the NVIDIA driver`, `NVML: Driver Not Loaded`, `NVMLError_DriverNotLoaded`, `^No devices were found`, `Failed to infer device type`, `on a CUDA device but torch.cuda.is_available\(\) is False`,
		`No visible GPU devices`, `only supported with GPUs, no GPUs found`), noDevice},
	{anyOf(`no kernel image is available`, `NO_BINARY_FOR_GPU`, `invalid device function`, `CUDA capability sm_\d+ is not compatible`,
		`only supports Ampere GPUs`, `only supported on GPUs with compute capability`, `Minimum capability: \d+\. Current capability`), diagnosis{
		model.LayerApplication, "gpu-architecture-mismatch", "was not built for the model of GPU in node {node}.", []string{
			"kubectl get node {node} -L nvidia.com/gpu.product -L nvidia.com/gpu.compute.major -L nvidia.com/gpu.compute.minor",
			"# Use an image built for that compute capability, or select nodes by nvidia.com/gpu.product.",
		},
	}},
	{anyOf(`invalid device ordinal`, `Duplicate GPU detected`, `number of required GPUs exceeds`), diagnosis{
		model.LayerApplication, "too-few-gpus", "uses more GPUs than it asked for, or numbers them wrongly.", []string{
			"# Make its GPU limit match its number of processes. In a container, GPUs are numbered from 0.",
		},
	}},
	{anyOf(`lib(cudart|cudnn|cublas|cufft|cusparse|curand|cupti|nccl|nvrtc|nvJitLink)\w*\.so[.\d]*: cannot open`), diagnosis{
		model.LayerApplication, "cuda-library-missing", "lacks a CUDA library. It belongs in the image, and the node does not supply it.", []string{
			"# Add the library to the image {image}, or its directory to LD_LIBRARY_PATH.",
		},
	}},
	{after(`undefined symbol: _*(nccl|cuda|cudnn|cublas|nvJitLink)`, `ImportError`, `OSError`, `symbol lookup error`).
		or(anyOf(`cuDNN version incompatibility`, `Torch not compiled with CUDA`)), diagnosis{
		model.LayerApplication, "cuda-library-mismatch", "has a framework that was not built for the CUDA libraries which it finds. Both belong to the image, and the node is not at fault.", []string{
			"# In the image {image}, install the framework's CUDA build, and keep other copies of its libraries off LD_LIBRARY_PATH.",
		},
	}},
	{anyOf(`busy or unavailable`, `DEVICES?_?UNAVAILABLE`), deviceBusy},
	{anyOf(`illegal memory access`, `ILLEGAL_?ADDRESS`, `device-side assert triggered`, `CUDA error: (misaligned address|an illegal instruction)`), cudaKernel},
}

var cudaErrors = []signature{
	{anyOf(`Invalid access of peer GPU memory over nvlink`, `CUDA_ERROR_CONTAINED`, `cudaErrorContained`), peerMemory},
	// DeepEP's kernels trap when they give up waiting, which CUDA then reports as a failed launch.
	{anyOf(`DeepEP timeout`, `DeepEP error: .*timeout`), ncclTimeout},
	{anyOf(`CUDA (runtime )?(error|failure)[: ]`, `CUDA_ERROR_\w+`, `CUDA (unknown error|driver initialization failed)`, `CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED|MAPPING_ERROR)`, `unspecified launch failure`,
		`Unexpected error from cudaGetDeviceCount`, `failed to initialize CUDA`, `Triton Error \[CUDA\]`, `DNN library initialization failed`), cudaError},
	{anyOf(`exec format error`), wrongPlatform},
	{anyOf(`NCCL WARN .*(no socket interface found|No device found|Unable to open device)`, `Bootstrap : no socket interface found`,
		`Call to ibv_(reg|create|open|alloc|query|get)\w+ failed`, `Call to ibv_modify_qp failed( with (error |\d+ )?(Invalid argument|No such device|No data)|$)`,
		`Error: network [\w ]+ not found`, `aws-ofi-nccl initialization failed`, `NET/OFI (Creating new endpoint.* failed|Couldn't (open|enable|allocate|find))`, `EFA provider has encountered an internal error`), ncclNetwork},
	{anyOf(`Unable to initialize any transports`, `nvshmem setup connections failed`, `cannot allocate mlx5dv_devx_uar`), diagnosis{
		ncclNetwork.layer, ncclNetwork.cause, "cannot set up NVSHMEM's RDMA network.", []string{
			"# The pod needs the RDMA device as a resource and the capability IPC_LOCK, and node {node} needs nvidia-peermem. On RoCE, check NVSHMEM_IB_GID_INDEX.", "{logs}",
		},
	}},
}

// diedOf matches what torchrun, DeepSpeed, mpirun and Python's multiprocessing say of a child that a signal ended.
func diedOf(number, name, description string) patternSet {
	return anyOf(`failed \(exitcode: -`+number+`\)`, `exits with return code = -`+number+`\b`, `exited on signal `+number+`\b`,
		`terminated with signal `+name, `died with <Signals.`+name, `is killed by signal: `+description)
}

// workerDeaths hide behind their launcher's exit code.
var workerDeaths = []signature{
	{diedOf("9", "SIGKILL", "Killed"), workerKilled},
	{diedOf("7", "SIGBUS", "Bus error").or(anyOf(`Caught signal 7 \(Bus error`, `Fatal Python error: Bus error`)), diagnosis{
		model.LayerApplication, "bus-error", "lost a process to SIGBUS, which mostly means that /dev/shm is full.", []string{shmFix, "{logs}"},
	}},
	{diedOf("11", "SIGSEGV", "Segmentation fault"), diagnosis{
		model.LayerApplication, "segfault", "lost a process to a segmentation fault, which is a bad address on the CPU, not on the GPU.", byCode[exitSegfault].fix,
	}},
}

var ncclErrors = []signature{
	{anyOf(`server socket has failed to (listen|bind).*(EADDRINUSE|address already in use)`), diagnosis{
		model.LayerApplication, "rendezvous-port-taken", "cannot listen for its other ranks, because another process has that port.", []string{
			"# Give each job on the host's network its own MASTER_PORT, and let only one process in a pod start the rendezvous.", "{logs}",
		},
	}},
	{anyOf(`ncclRemoteError`, `remote process exited`, `JAX distributed service detected fatal errors`, `RendezvousConnectionError`).or(after(hangUp, `NCCL`, `c10d`, `TCPStore`)).or(socketError(hangUp)), ncclPeerLost},
	{anyOf(`Watchdog caught collective operation timeout`, `NCCL.*(timed out|timeout at)`, `RendezvousTimeoutError`, `Dist(Store|Network)Error`, `client socket has timed out`,
		`Timed out waiting \d+ms for (recv|send) operation`, `watchdog got stuck for`, `DEADLINE_EXCEEDED: Barrier timed out`), ncclTimeout},
	{anyOf(`nccl(System|Internal|UnhandledCuda)Error`, `ncclInvalid(Usage|Argument)`, `NCCL error`, `NCCL operation .* failed`, `NCCL communicator was aborted`, `Call to ibv_\w+ failed`), ncclError},
}
