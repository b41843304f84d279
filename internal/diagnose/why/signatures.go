package why

import (
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	seeHistory = "kubectl gpuwitness history --node {node}"
	seePlugin  = "kubectl get pods -A -o wide --field-selector spec.nodeName={node} | grep -E 'nvidia|device-plugin'"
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
	deviceBusy = diagnosis{model.LayerApplication, "gpu-busy", "cannot open its GPU: another process has it in exclusive mode, or it awaits a reset.", []string{
		"# On node {node}: nvidia-smi --query-gpu=index,compute_mode --format=csv",
		seeHistory,
	}}
	ncclPeerLost = diagnosis{model.LayerApplication, "nccl-peer-lost", "lost its connection to another rank. That rank probably failed first, and this one only followed.", askTheWorkload}
	ncclTimeout  = diagnosis{model.LayerApplication, "nccl-timeout", "gave up waiting for the other ranks: one of them hung, died or never started.", askTheWorkload}
	ncclError    = diagnosis{model.LayerApplication, "nccl-error", "failed in NCCL.", append([]string{"# Run it with NCCL_DEBUG=INFO, and read the first WARN."}, askTheWorkload...)}

	askTheWorkload = []string{"# Ask about the whole workload, to find the pod that failed first:", "kubectl gpuwitness why -n {ns} {workload}"}

	lostDevice = signature{anyOf(`Failed to initialize NVML: Unknown Error`), diagnosis{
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
var logSignatures = []signature{
	{anyOf(lostGPU, `uncorrectable (ECC|NVLink) error`, `ECC_?UNCORRECTABLE`, `NVLINK_?UNCORRECTABLE`), gpuErrorInLog},
	{mismatchWords, driverMismatch},
	lostDevice,
	{anyOf(`system not yet initialized`, `SYSTEM_?NOT_?READY`), diagnosis{model.LayerHardware, "fabric-not-ready", "cannot use its GPU because the NVLink fabric of node {node} is not up.", []string{
		"# On the node, check that nvidia-fabricmanager runs, and has the driver's version.",
	}}},
	{anyOf(`CUDA (error:? |failure:? \d* ?)?'?out of memory`, `CUDA_ERROR_OUT_OF_MEMORY`, `cudaErrorMemoryAllocation`, `cudaMalloc\w* failed:? out of memory`, `CU(BLAS|DNN)_STATUS_ALLOC_FAILED`, `OOM when allocating tensor.*GPU`, `RESOURCE_EXHAUSTED: Out of memory`,
		`No available memory for the cache blocks`, `Free memory on device .* is less than desired`, `larger than the (available KV cache memory|maximum number of tokens that can be stored in KV cache)`), cudaOOM},
	{anyOf(`NCCL WARN .*(posix_fallocate|shared memory|/dev/shm).*(No space left|fail|error)`, `NCCL WARN .*(Error|fail).*(shared memory|/dev/shm)`, `insufficient shared memory`, `out of shared memory`, `unable to (write to file|allocate shared memory).*(</torch_|shm)`), diagnosis{
		model.LayerApplication, "shm-too-small", "ran out of shared memory: its /dev/shm is too small.", []string{shmFix},
	}},
	{anyOf(`driver on your system is too old`, `driver version is insufficient`, `INSUFFICIENT_?DRIVER`, `PTX was compiled with an unsupported toolchain`), driverTooOld},
	{anyOf(`no CUDA-capable device`, `CUDA_ERROR_NO_DEVICE`, `cudaErrorNoDevice`, `No CUDA GPUs are available`, `Found no NVIDIA driver`, `NVIDIA Driver was not detected`, `lib(cuda|nvidia-ml)\.so[.\d]*: cannot open`, `nvidia-smi"?: (command |executable file )?not found`,
		`NVML Shared Library Not Found`, `couldn't find libnvidia-ml`, `couldn't communicate with the NVIDIA driver`, `NVML: Driver Not Loaded`, `^No devices were found`, `Failed to infer device type`, `on a CUDA device but torch.cuda.is_available\(\) is False`), noDevice},
	{anyOf(`no kernel image is available`, `NO_BINARY_FOR_GPU`, `invalid device function`, `CUDA capability sm_\d+ is not compatible`), diagnosis{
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
	{anyOf(`busy or unavailable`, `DEVICES?_?UNAVAILABLE`), deviceBusy},
	{anyOf(`illegal memory access`, `ILLEGAL_?ADDRESS`, `device-side assert triggered`, `CUDA error: (misaligned address|an illegal instruction)`), cudaKernel},
	{anyOf(`CUDA (runtime )?(error|failure)[: ]`, `CUDA_ERROR_\w+`, `CUDA (unknown error|driver initialization failed)`, `CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)`, `unspecified launch failure`), cudaError},
	{anyOf(`exec format error`), wrongPlatform},
	{anyOf(`NCCL WARN .*(no socket interface found|ibv_\w+ failed|No device found|Unable to open device)`), diagnosis{
		model.LayerApplication, "nccl-network", "cannot set up NCCL's network.", []string{
			"# Check NCCL_SOCKET_IFNAME and NCCL_IB_HCA. For RDMA, the pod needs the device as a resource, and the capability IPC_LOCK.",
		},
	}},
	{anyOf(`ncclRemoteError`, `remote process exited`, `NCCL.*`+hangUp, `gloo.*`+hangUp, `c10d.*`+hangUp, `TCPStore.*`+hangUp, `NCCL WARN NET/IB.*completion.*(error|status)`), ncclPeerLost},
	{anyOf(`Watchdog caught collective operation timeout`, `NCCL.*(timed out|timeout at)`, `RendezvousTimeoutError`, `Dist(Store|Network)Error`, `client socket has timed out`), ncclTimeout},
	{anyOf(`nccl(System|Internal|UnhandledCuda)Error`, `ncclInvalid(Usage|Argument)`, `NCCL error`), ncclError},
}
