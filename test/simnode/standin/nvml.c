// A stand-in for libnvidia-ml.so.1, compiled against the binding's own header.
//
// It keeps no state of its own. Every call reads the key=value files in ../sim,
// relative to the library: "driver", and "gpuN" for each GPU. See state.go.

#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "nvml.h"

enum { MAX_GPUS = 64, MAX_LINE = 256, MAX_PATH = PATH_MAX + 64 };

static char state_dir[PATH_MAX + 16];
static const uint32_t *bell; // counts changes; a futex that the writer wakes
static int initialized;
static char handles[MAX_GPUS]; // a device's handle is the address of its element

#define TRY(call) \
	do { \
		nvmlReturn_t result_ = (call); \
		if (result_ != NVML_SUCCESS) \
			return result_; \
	} while (0)

// State files

static FILE *open_state(const char *name) {
	char path[MAX_PATH];
	snprintf(path, sizeof path, "%s/%s", state_dir, name);
	return fopen(path, "re");
}

__attribute__((constructor)) static void find_state(void) {
	Dl_info self;
	char path[PATH_MAX];
	if (!dladdr(handles, &self) || !realpath(self.dli_fname, path))
		return;
	*strrchr(path, '/') = '\0';
	snprintf(state_dir, sizeof state_dir, "%s/../sim", path);

	FILE *file = open_state("bell");
	if (!file)
		return;
	void *mapped = mmap(NULL, sizeof *bell, PROT_READ, MAP_SHARED, fileno(file), 0);
	if (mapped != MAP_FAILED)
		bell = mapped;
	fclose(file);
}

// read_text answers NOT_SUPPORTED for a missing key, as a GPU does for a
// reading that it does not have.
static nvmlReturn_t read_text(const char *name, const char *key, char *value, size_t size) {
	FILE *file = open_state(name);
	if (!file)
		return NVML_ERROR_UNKNOWN;
	nvmlReturn_t result = NVML_ERROR_NOT_SUPPORTED;
	size_t length = strlen(key);
	char line[MAX_LINE];
	while (fgets(line, sizeof line, file)) {
		if (strncmp(line, key, length) != 0 || line[length] != '=')
			continue;
		line[strcspn(line, "\n")] = '\0';
		size_t needed = snprintf(value, size, "%s", line + length + 1);
		result = needed < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
		break;
	}
	fclose(file);
	return result;
}

static nvmlReturn_t read_number(const char *name, const char *key, unsigned int *value) {
	char text[MAX_LINE];
	TRY(read_text(name, key, text, sizeof text));
	*value = strtoul(text, NULL, 0);
	return NVML_SUCCESS;
}

static uint32_t bell_count(void) { return __atomic_load_n(bell, __ATOMIC_ACQUIRE); }

// await_change returns once the bell has rung since it read seen, or at the
// deadline, if there is one.
static void await_change(uint32_t seen, const struct timespec *deadline) {
	syscall(SYS_futex, bell, FUTEX_WAIT_BITSET, seen, deadline, NULL, FUTEX_BITSET_MATCH_ANY);
}

// Injected trouble

// order returns the value of "what.function", or else of "what.*", or else 0.
static unsigned int order(const char *name, const char *what, const char *function) {
	char key[MAX_LINE];
	unsigned int value = 0;
	snprintf(key, sizeof key, "%s.%s", what, function);
	if (read_number(name, key, &value) != NVML_SUCCESS) {
		snprintf(key, sizeof key, "%s.*", what);
		read_number(name, key, &value);
	}
	return value;
}

static nvmlReturn_t misbehave(const char *name, const char *function) {
	for (uint32_t seen = bell_count(); order(name, "hang", function); seen = bell_count())
		await_change(seen, NULL);
	if (order(name, "crash", function)) {
		fprintf(stderr, "simulated crash in %s\n", function);
		abort();
	}
	return (nvmlReturn_t)order(name, "fail", function);
}

static nvmlReturn_t enter(const char *function) {
	return initialized ? misbehave("driver", function) : NVML_ERROR_UNINITIALIZED;
}

static int index_of(nvmlDevice_t device) { return (char *)device.handle - handles; }

static nvmlDevice_t device_at(int index) { return (nvmlDevice_t){(void *)&handles[index]}; }

// gpu_file names a device's state file, until this thread calls it again.
static const char *gpu_file(nvmlDevice_t device) {
	static __thread char name[16];
	snprintf(name, sizeof name, "gpu%d", index_of(device));
	return name;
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
	case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
	default: return "Unknown Error";
	}
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length) {
	TRY(enter(__func__));
	return read_text("driver", "version", version, length);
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
		return read_text(gpu_file(device), key, value, length); \
	}

#define NUMBER_READING(function, key) \
	nvmlReturn_t function(nvmlDevice_t device, unsigned int *value) { \
		TRY(enter_device(__func__, device)); \
		return read_number(gpu_file(device), key, value); \
	}

TEXT_READING(nvmlDeviceGetUUID, "uuid")
TEXT_READING(nvmlDeviceGetName, "model")
TEXT_READING(nvmlDeviceGetSerial, "serial")
TEXT_READING(nvmlDeviceGetVbiosVersion, "vbios")
NUMBER_READING(nvmlDeviceGetMinorNumber, "minor")

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
	TRY(enter_device(__func__, device));
	char address[MAX_LINE];
	TRY(read_text(gpu_file(device), "pci", address, sizeof address));
	*pci = (nvmlPciInfo_t){.pciDeviceId = 0x233010de, .pciSubSystemId = 0x16c110de};
	if (sscanf(address, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device) != 3)
		return NVML_ERROR_UNKNOWN;
	snprintf(pci->busId, sizeof pci->busId, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
	snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "%04X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
	return NVML_SUCCESS;
}

// Events
//
// The file "events" only grows, by lines of "gpu type data gi ci". A set
// delivers a GPU's lines from where the file ended when the GPU was registered.

struct event_set {
	FILE *events;
	long next;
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
	if (!set || !(set->events = open_state("events"))) {
		free(set);
		return NVML_ERROR_UNKNOWN;
	}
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
		if (!(set->gpus[gpu].types & found.eventType) || start < set->gpus[gpu].from)
			continue;
		found.device = device_at(gpu);
		*event = found;
		return 1;
	}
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

// The header lets a wait fail with GPU_IS_LOST. This one takes the worst
// reading: once drained, a set with a lost GPU fails at once, every time.
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t handle, nvmlEventData_t *event, unsigned int timeout_ms) {
	struct event_set *set = (struct event_set *)handle.handle;
	struct timespec deadline;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	long long nanoseconds = deadline.tv_nsec + timeout_ms * 1000000LL;
	deadline.tv_sec += nanoseconds / 1000000000;
	deadline.tv_nsec = nanoseconds % 1000000000;

	for (;;) {
		uint32_t seen = bell ? bell_count() : 0;
		TRY(enter(__func__));
		nvmlReturn_t health = check_registered(__func__, set);
		if (take_event(set, event))
			return NVML_SUCCESS;
		TRY(health);
		if (has_passed(&deadline))
			return NVML_ERROR_TIMEOUT;
		await_change(seen, &deadline);
	}
}
