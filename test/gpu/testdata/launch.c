// launch PTX KERNEL runs one kernel on the first visible GPU, and expects it to
// fault. It then prints "faulted" and lives until its input closes, so that its
// pid can still be looked up. It needs the driver, and no CUDA toolkit.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// Far from any allocation; its low 24 bits are far beyond shared memory too.
static const uint64_t bad_address = 0x0bad00fff000;

static void *cuda;

static void *find(const char *name) {
	void *function = dlsym(cuda, name);
	if (!function) {
		fprintf(stderr, "libcuda.so.1 has no %s\n", name);
		exit(1);
	}
	return function;
}

static void check(const char *name, int result) {
	if (result != 0) {
		fprintf(stderr, "%s failed with CUDA error %d\n", name, result);
		exit(1);
	}
}

// CALL calls a function of the driver API, given the types of its parameters.
#define CALL(name, types, ...) check(#name, ((int(*) types)find(#name))(__VA_ARGS__))

int main(int argc, char **argv) {
	if (argc != 3) {
		fprintf(stderr, "usage: launch PTX KERNEL\n");
		return 2;
	}
	if (!(cuda = dlopen("libcuda.so.1", RTLD_NOW))) {
		fprintf(stderr, "%s\n", dlerror());
		return 1;
	}

	int device;
	void *context, *module, *kernel;
	CALL(cuInit, (unsigned), 0);
	CALL(cuDeviceGet, (int *, int), &device, 0);
	CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
	CALL(cuCtxSetCurrent, (void *), context);
	CALL(cuModuleLoad, (void **, const char *), &module, argv[1]);
	CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, argv[2]);

	void *parameters[] = {(void *)&bad_address};
	CALL(cuLaunchKernel,
	     (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **),
	     kernel, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL);
	int result = ((int (*)(void))find("cuCtxSynchronize"))();
	if (result == 0) {
		fprintf(stderr, "%s ran without a fault\n", argv[2]);
		return 1;
	}

	printf("faulted with CUDA error %d\n", result);
	fflush(stdout);
	while (getchar() != EOF) {
	}
	return 0;
}
