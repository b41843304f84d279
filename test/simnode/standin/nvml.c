// A stand-in for libnvidia-ml.so.1, compiled against the binding's own header.
// It keeps no state of its own: every call answers from the node's files.

#include "state.h"

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "nvml.h"

static int initialized;
// A handle is the address of an element: a GPU's first, or one for each MIG slot.
static char handles[MAX_GPUS][1 + MAX_MIG];

#define TRY(call) \
	do { \
		nvmlReturn_t result_ = (call); \
		if (result_ != NVML_SUCCESS) \
			return result_; \
	} while (0)

// read_text answers NOT_SUPPORTED for a missing key, as a GPU does for a
// reading that it does not have.
static nvmlReturn_t read_text(const char *name, const char *key, char *value, size_t size) {
	char text[MAX_LINE];
	if (!find_text(name, key, text))
		return NVML_ERROR_NOT_SUPPORTED;
	return (size_t)snprintf(value, size, "%s", text) < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t read_wide(const char *name, const char *key, unsigned long long *value) {
	return find_number(name, key, value) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

static nvmlReturn_t read_number(const char *name, const char *key, unsigned int *value) {
	unsigned long long wide;
	TRY(read_wide(name, key, &wide));
	*value = wide;
	return NVML_SUCCESS;
}

static nvmlReturn_t check_driver(const char *function) {
	return initialized ? misbehave("driver", function) : NVML_ERROR_UNINITIALIZED;
}

// Each call enters once.
static nvmlReturn_t enter(const char *function) {
	if (calls)
		__atomic_add_fetch(calls, 1, __ATOMIC_RELAXED);
	return check_driver(function);
}

static int index_of(nvmlDevice_t device) { return ((char *)device.handle - handles[0]) / (1 + MAX_MIG); }

// slot_of is -1 for a whole GPU.
static int slot_of(nvmlDevice_t device) { return (char *)device.handle - handles[index_of(device)] - 1; }

static nvmlDevice_t device_at(int index) { return (nvmlDevice_t){(void *)handles[index]}; }

static const char *gpu_file(nvmlDevice_t device) { return gpu_state(index_of(device)); }

// own_key turns a key into that of the MIG device, if the handle is of one.
static const char *own_key(nvmlDevice_t device, const char *key) {
	return slot_of(device) < 0 ? key : part_key("mig", slot_of(device), key);
}

static nvmlReturn_t enter_device(const char *function, nvmlDevice_t device) {
	TRY(enter(function));
	if (!device.handle || index_of(device) < 0 || index_of(device) >= MAX_GPUS)
		return NVML_ERROR_INVALID_ARGUMENT;
	return misbehave(gpu_file(device), function);
}

// The library

nvmlReturn_t nvmlInit_v2(void) {
	if (!bell)
		return NVML_ERROR_DRIVER_NOT_LOADED;
	TRY(misbehave("driver", __func__));
	initialized = 1;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) {
	TRY(enter(__func__));
	initialized = 0;
	return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) {
	switch (result) {
	case NVML_SUCCESS: return "Success";
	case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
	case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
	case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
	case NVML_ERROR_TIMEOUT: return "Timeout";
	case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
	case NVML_ERROR_RESET_REQUIRED: return "GPU requires reset";
	case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
	default: return "Unknown Error";
	}
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length) {
	TRY(enter(__func__));
	return read_text("driver", "version", version, length);
}

nvmlReturn_t nvmlSystemGetConfComputeState(nvmlConfComputeSystemState_t *state) {
	TRY(enter(__func__));
	*state = (nvmlConfComputeSystemState_t){.ccFeature = number_or_zero("driver", "confidential")};
	return NVML_SUCCESS;
}

// Devices

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
	TRY(enter(__func__));
	return read_number("driver", "count", count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
	unsigned int count;
	TRY(read_number("driver", "count", &count));
	if (index >= count)
		return NVML_ERROR_INVALID_ARGUMENT;
	nvmlDevice_t handle = device_at(index);
	TRY(enter_device(__func__, handle));
	*device = handle;
	return NVML_SUCCESS;
}

#define TEXT_READING(function, key) \
	nvmlReturn_t function(nvmlDevice_t device, char *value, unsigned int length) { \
		TRY(enter_device(__func__, device)); \
		return read_text(gpu_file(device), own_key(device, key), value, length); \
	}

#define NUMBER_READING(function, key) \
	nvmlReturn_t function(nvmlDevice_t device, unsigned int *value) { \
		TRY(enter_device(__func__, device)); \
		return read_number(gpu_file(device), own_key(device, key), value); \
	}

#define WIDE_READING(function, key) \
	nvmlReturn_t function(nvmlDevice_t device, unsigned long long *value) { \
		TRY(enter_device(__func__, device)); \
		return read_wide(gpu_file(device), key, value); \
	}

TEXT_READING(nvmlDeviceGetUUID, "uuid")
TEXT_READING(nvmlDeviceGetName, "model")
TEXT_READING(nvmlDeviceGetSerial, "serial")
TEXT_READING(nvmlDeviceGetVbiosVersion, "vbios")
NUMBER_READING(nvmlDeviceGetMinorNumber, "minor")

static nvmlReturn_t read_pci(nvmlDevice_t device, const char *key, nvmlPciInfo_t *pci) {
	char address[MAX_LINE];
	TRY(read_text(gpu_file(device), key, address, sizeof address));
	*pci = (nvmlPciInfo_t){.pciDeviceId = 0x233010de, .pciSubSystemId = 0x16c110de};
	if (sscanf(address, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device) != 3)
		return NVML_ERROR_UNKNOWN;
	snprintf(pci->busId, sizeof pci->busId, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
	snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "%04X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
	TRY(enter_device(__func__, device));
	return read_pci(device, "pci", pci);
}

// Readings

NUMBER_READING(nvmlDeviceGetPersistenceMode, "persistence")
NUMBER_READING(nvmlDeviceGetPowerUsage, "power")
NUMBER_READING(nvmlDeviceGetEnforcedPowerLimit, "power.limit")
NUMBER_READING(nvmlDeviceGetPerformanceState, "pstate")
NUMBER_READING(nvmlDeviceGetCurrPcieLinkGeneration, "pcie.generation")
NUMBER_READING(nvmlDeviceGetMaxPcieLinkGeneration, "pcie.generation.max")
NUMBER_READING(nvmlDeviceGetCurrPcieLinkWidth, "pcie.width")
NUMBER_READING(nvmlDeviceGetMaxPcieLinkWidth, "pcie.width.max")
NUMBER_READING(nvmlDeviceGetPcieReplayCounter, "pcie.replays")
NUMBER_READING(nvmlDeviceGetRetiredPagesPendingStatus, "pages.pending")
WIDE_READING(nvmlDeviceGetCurrentClocksEventReasons, "throttle")
WIDE_READING(nvmlDeviceGetCurrentClocksThrottleReasons, "throttle")

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned int *value) {
	TRY(enter_device(__func__, device));
	return sensor == NVML_TEMPERATURE_GPU ? read_number(gpu_file(device), "temperature", value) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading) {
	TRY(enter_device(__func__, device));
	if (reading->version != nvmlTemperature_v1)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	return read_number(gpu_file(device), "temperature", (unsigned int *)&reading->temperature);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
	TRY(enter_device(__func__, device));
	if (number_or_zero(gpu_file(device), "mig.count"))
		return NVML_ERROR_NOT_SUPPORTED;
	return read_number(gpu_file(device), "utilization", &rates->gpu);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
	TRY(enter_device(__func__, device));
	TRY(read_wide(gpu_file(device), "memory.total", &memory->total));
	return read_wide(gpu_file(device), "memory.used", &memory->used);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
	TRY(enter_device(__func__, device));
	if (memory->version != nvmlMemory_v2)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	TRY(read_wide(gpu_file(device), "memory.total", &memory->total));
	return read_wide(gpu_file(device), "memory.used", &memory->used);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
					 unsigned long long *count) {
	TRY(enter_device(__func__, device));
	char key[MAX_LINE];
	snprintf(key, sizeof key, "ecc.%s.%s", counter == NVML_VOLATILE_ECC ? "volatile" : "aggregate",
		 type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected" : "uncorrected");
	return read_wide(gpu_file(device), key, count);
}

nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t device, nvmlEccSramErrorStatus_t *status) {
	TRY(enter_device(__func__, device));
	if (status->version != nvmlEccSramErrorStatus_v1)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	TRY(read_wide(gpu_file(device), "sram.corrected", &status->aggregateCor));
	TRY(read_wide(gpu_file(device), "sram.parity", &status->aggregateUncParity));
	TRY(read_wide(gpu_file(device), "sram.secded", &status->aggregateUncSecDed));
	return read_number(gpu_file(device), "sram.exceeded", &status->bThresholdExceeded);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned int *correctable, unsigned int *uncorrectable,
				       unsigned int *pending, unsigned int *failed) {
	TRY(enter_device(__func__, device));
	if (number_or_zero(gpu_file(device), "mig.count"))
		return NVML_ERROR_NOT_SUPPORTED;
	TRY(read_number(gpu_file(device), "rows.correctable", correctable));
	TRY(read_number(gpu_file(device), "rows.uncorrectable", uncorrectable));
	TRY(read_number(gpu_file(device), "rows.pending", pending));
	return read_number(gpu_file(device), "rows.failed", failed);
}

nvmlReturn_t nvmlDeviceGetRetiredPages(nvmlDevice_t device, nvmlPageRetirementCause_t cause, unsigned int *count,
				       unsigned long long *addresses) {
	TRY(enter_device(__func__, device));
	unsigned int room = *count;
	TRY(read_number(gpu_file(device), cause == NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR ? "pages.double" : "pages.single", count));
	if (*count > room)
		return NVML_ERROR_INSUFFICIENT_SIZE;
	for (unsigned int page = 0; page < *count; page++)
		addresses[page] = 0x4d2a0000 + 0x10000ULL * page;
	return NVML_SUCCESS;
}

static nvmlReturn_t read_fabric(nvmlDevice_t device, nvmlGpuFabricState_t *state, nvmlReturn_t *status) {
	*state = number_or_zero(gpu_file(device), "fabric.state");
	*status = number_or_zero(gpu_file(device), "fabric.status");
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *info) {
	TRY(enter_device(__func__, device));
	return read_fabric(device, &info->state, &info->status);
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *versioned) {
	TRY(enter_device(__func__, device));
	nvmlGpuFabricInfo_v2_t *info = (nvmlGpuFabricInfo_v2_t *)versioned;
	if (info->version != nvmlGpuFabricInfo_v2)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	info->healthMask = number_or_zero(gpu_file(device), "fabric.health");
	return read_fabric(device, &info->state, &info->status);
}

// A narrow value leaves the rest of its union as it was, which is not zero.
static nvmlReturn_t read_field(nvmlDevice_t device, nvmlFieldValue_t *field) {
	const char *file = gpu_file(device);
	memset(&field->value, 0xa5, sizeof field->value);
	field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
	switch (field->fieldId) {
	case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION:
		return read_number(file, "recovery", &field->value.uiVal);
	case NVML_FI_DEV_NVLINK_REMOTE_NVLINK_ID:
		return read_number(file, part_key("link", field->scopeId, "port"), &field->value.uiVal);
	case NVML_FI_DEV_NVLINK_ERROR_DL_CRC:
		field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
		return read_wide(file, part_key("link", field->scopeId, "errors"), &field->value.ullVal);
	default:
		return NVML_ERROR_NOT_SUPPORTED;
	}
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
	TRY(enter_device(__func__, device));
	for (int i = 0; i < count; i++)
		fields[i].nvmlReturn = read_field(device, &fields[i]);
	return NVML_SUCCESS;
}

// NVLinks

static nvmlReturn_t enter_link(const char *function, nvmlDevice_t device, unsigned int link) {
	TRY(enter_device(function, device));
	unsigned int count;
	TRY(read_number(gpu_file(device), "link.count", &count));
	return link < count ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

// Under MIG every link reads as down (DCGM's DcgmHealthWatch.cpp, MonitorNVLinkStatus).
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned int link, nvmlEnableState_t *up) {
	TRY(enter_link(__func__, device, link));
	TRY(read_number(gpu_file(device), part_key("link", link, "up"), up));
	if (number_or_zero(gpu_file(device), "mig.count"))
		*up = NVML_FEATURE_DISABLED;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned int link, nvmlPciInfo_t *pci) {
	TRY(enter_link(__func__, device, link));
	return read_pci(device, part_key("link", link, "pci"), pci);
}

nvmlReturn_t nvmlDeviceGetNvLinkErrorCounter(nvmlDevice_t device, unsigned int link, nvmlNvLinkErrorCounter_t counter,
					     unsigned long long *value) {
	TRY(enter_link(__func__, device, link));
	TRY(read_wide(gpu_file(device), part_key("link", link, "errors"), value));
	if (counter != NVML_NVLINK_ERROR_DL_CRC_FLIT)
		*value = 0;
	return NVML_SUCCESS;
}

// MIG

NUMBER_READING(nvmlDeviceGetMaxMigDeviceCount, "mig.slots")
NUMBER_READING(nvmlDeviceGetGpuInstanceId, "gi")
NUMBER_READING(nvmlDeviceGetComputeInstanceId, "ci")

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending) {
	TRY(enter_device(__func__, device));
	unsigned int count;
	TRY(read_number(gpu_file(device), "mig.count", &count));
	*current = *pending = count > 0;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned int slot, nvmlDevice_t *mig) {
	TRY(enter_device(__func__, device));
	if (slot >= number_or_zero(gpu_file(device), "mig.count"))
		return NVML_ERROR_NOT_FOUND;
	mig->handle = (void *)&handles[index_of(device)][1 + slot];
	return NVML_SUCCESS;
}

// A GPU instance goes by the handle of the first MIG device in it.
nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned int id, nvmlGpuInstance_t *instance) {
	TRY(enter_device(__func__, device));
	for (unsigned int slot = 0; slot < number_or_zero(gpu_file(device), "mig.count"); slot++) {
		if (number_or_zero(gpu_file(device), part_key("mig", slot, "gi")) == id) {
			instance->handle = (void *)&handles[index_of(device)][1 + slot];
			return NVML_SUCCESS;
		}
	}
	return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info) {
	nvmlDevice_t mig = {(void *)instance.handle};
	TRY(enter_device(__func__, mig));
	*info = (nvmlGpuInstanceInfo_t){.device = device_at(index_of(mig))};
	TRY(read_number(gpu_file(mig), own_key(mig, "gi"), &info->id));
	TRY(read_number(gpu_file(mig), own_key(mig, "profile.id"), &info->profileId));
	return read_number(gpu_file(mig), own_key(mig, "start"), &info->placement.start);
}

// Processes

// From 535.43 to 535.86 the _v3 calls fill a structure that is eight bytes longer
// (XuehaiPan/nvitop, pull requests 79 and 89).
static size_t v3_size(void) {
	char version[MAX_LINE] = "";
	unsigned int branch = 0, minor = 0;
	find_text("driver", "version", version);
	sscanf(version, "%u.%u", &branch, &minor);
	return sizeof(nvmlProcessInfo_t) + (branch == 535 && minor >= 43 && minor <= 86 ? 8 : 0);
}

// Every version of the structure starts as the first does.
static nvmlReturn_t list_processes(nvmlDevice_t device, const char *kind, unsigned int *count, char *infos, size_t size) {
	const char *file = gpu_file(device);
	char key[MAX_LINE];
	snprintf(key, sizeof key, "%s.count", kind);
	unsigned int room = *count;
	*count = number_or_zero(file, key);
	if (*count > room)
		return NVML_ERROR_INSUFFICIENT_SIZE;
	for (unsigned int i = 0; i < *count; i++) {
		nvmlProcessInfo_v1_t *info = memset(infos + i * size, 0xff, size); // not available
		info->pid = number_or_zero(file, part_key(kind, i, "pid"));
		find_number(file, part_key(kind, i, "memory"), &info->usedGpuMemory);
	}
	return NVML_SUCCESS;
}

#define PROCESS_LIST(function, kind, info_type, size) \
	nvmlReturn_t function(nvmlDevice_t device, unsigned int *count, info_type *infos) { \
		TRY(enter_device(__func__, device)); \
		return list_processes(device, kind, count, (char *)infos, size); \
	}

PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v3, "compute", nvmlProcessInfo_t, v3_size())
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v2, "compute", nvmlProcessInfo_v2_t, sizeof *infos)
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses, "compute", nvmlProcessInfo_v1_t, sizeof *infos)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics", nvmlProcessInfo_t, v3_size())
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics", nvmlProcessInfo_v2_t, sizeof *infos)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps", nvmlProcessInfo_t, v3_size())
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, "mps", nvmlProcessInfo_v2_t, sizeof *infos)

// Events
//
// The file "events" only grows, by lines of "gpu type data gi ci". A set
// delivers a GPU's lines from where the file ended when the GPU was registered.

struct event_set {
	FILE *events;
	long next;
	uint32_t drained; // the bell's count when the file last had nothing more
	struct {
		unsigned long long types;
		long from;
	} gpus[MAX_GPUS];
};

static long end_of(FILE *file) {
	fseek(file, 0, SEEK_END);
	return ftell(file);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *handle) {
	TRY(enter(__func__));
	struct event_set *set = calloc(1, sizeof *set);
	if (!set || !(set->events = open_state("events", "re"))) {
		free(set);
		return NVML_ERROR_UNKNOWN;
	}
	set->drained = bell_count();
	set->next = end_of(set->events);
	handle->handle = (void *)set;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t handle) {
	TRY(enter(__func__));
	struct event_set *set = (struct event_set *)handle.handle;
	fclose(set->events);
	free(set);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
	TRY(enter_device(__func__, device));
	unsigned int supported = 0;
	read_number(gpu_file(device), "events", &supported);
	*types = supported;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t handle) {
	TRY(enter_device(__func__, device));
	unsigned int supported = 0;
	read_number(gpu_file(device), "events", &supported);
	if (types & ~(unsigned long long)supported)
		return NVML_ERROR_NOT_SUPPORTED;
	struct event_set *set = (struct event_set *)handle.handle;
	set->gpus[index_of(device)].types |= types;
	set->gpus[index_of(device)].from = end_of(set->events);
	return NVML_SUCCESS;
}

static int take_event(struct event_set *set, nvmlEventData_t *event) {
	uint32_t rung = bell_count();
	if (rung == set->drained)
		return 0;
	char line[MAX_LINE];
	fseek(set->events, set->next, SEEK_SET);
	while (fgets(line, sizeof line, set->events) && strchr(line, '\n')) {
		long start = set->next;
		set->next += strlen(line);
		unsigned int gpu;
		nvmlEventData_t found;
		if (sscanf(line, "%u %llu %llu %u %u", &gpu, &found.eventType, &found.eventData, &found.gpuInstanceId,
			   &found.computeInstanceId) != 5 || gpu >= MAX_GPUS)
			continue;
		unsigned long long taker = gpu;
		find_number("driver", "events.to", &taker);
		if (taker >= MAX_GPUS || !(set->gpus[taker].types & found.eventType) || start < set->gpus[taker].from)
			continue;
		found.device = device_at(gpu);
		*event = found;
		return 1;
	}
	set->drained = rung;
	return 0;
}

static nvmlReturn_t check_registered(const char *function, struct event_set *set) {
	for (int gpu = 0; gpu < MAX_GPUS; gpu++)
		if (set->gpus[gpu].types)
			TRY(misbehave(gpu_file(device_at(gpu)), function));
	return NVML_SUCCESS;
}

static int has_passed(const struct timespec *deadline) {
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec != deadline->tv_sec ? now.tv_sec > deadline->tv_sec : now.tv_nsec >= deadline->tv_nsec;
}

// A wait sleeps in the kernel until the node changes, as the real one does in poll(2).
// The header lets a wait fail with GPU_IS_LOST. This one takes the worst
// reading: once drained, a set with a lost GPU fails at once, every time.
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t handle, nvmlEventData_t *event, unsigned int timeout_ms) {
	struct event_set *set = (struct event_set *)handle.handle;
	struct timespec deadline;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	long long nanoseconds = deadline.tv_nsec + timeout_ms * 1000000LL;
	deadline.tv_sec += nanoseconds / 1000000000;
	deadline.tv_nsec = nanoseconds % 1000000000;

	TRY(enter(__func__));
	for (;;) {
		uint32_t seen = bell_count();
		TRY(check_driver(__func__));
		nvmlReturn_t health = check_registered(__func__, set);
		if (take_event(set, event))
			return NVML_SUCCESS;
		TRY(health);
		if (has_passed(&deadline))
			return NVML_ERROR_TIMEOUT;
		await_change(seen, &deadline);
	}
}
