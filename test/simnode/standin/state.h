// How the stand-in libraries read the node: key=value files in ../sim, relative
// to the library. See state.go.

#define _GNU_SOURCE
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

enum { MAX_GPUS = 64, MAX_MIG = 7, MAX_LINE = 256, MAX_PATH = PATH_MAX + 64 };

static char state_dir[PATH_MAX + 16];
static const uint32_t *bell; // counts changes; a futex that the writer wakes

static FILE *open_state(const char *name) {
	char path[MAX_PATH];
	snprintf(path, sizeof path, "%s/%s", state_dir, name);
	return fopen(path, "re");
}

__attribute__((constructor)) static void find_state(void) {
	Dl_info self;
	char path[PATH_MAX];
	if (!dladdr(state_dir, &self) || !realpath(self.dli_fname, path))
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

// gpu_state names a GPU's file, until this thread calls it again.
static const char *gpu_state(int index) {
	static __thread char name[16];
	snprintf(name, sizeof name, "gpu%d", index);
	return name;
}

// part_key spells a key such as "link.3.up", until this thread calls it again.
static const char *part_key(const char *part, int index, const char *key) {
	static __thread char whole[MAX_LINE];
	snprintf(whole, sizeof whole, "%s.%d.%s", part, index, key);
	return whole;
}

static int find_text(const char *name, const char *key, char value[MAX_LINE]) {
	FILE *file = open_state(name);
	if (!file)
		return 0;
	size_t length = strlen(key);
	char line[MAX_LINE];
	int found = 0;
	while (!found && fgets(line, sizeof line, file))
		found = strncmp(line, key, length) == 0 && line[length] == '=';
	fclose(file);
	if (found) {
		line[strcspn(line, "\n")] = '\0';
		strcpy(value, line + length + 1);
	}
	return found;
}

static int find_number(const char *name, const char *key, unsigned long long *value) {
	char text[MAX_LINE];
	if (!find_text(name, key, text))
		return 0;
	*value = strtoull(text, NULL, 0);
	return 1;
}

static unsigned long long number_or_zero(const char *name, const char *key) {
	unsigned long long value = 0;
	find_number(name, key, &value);
	return value;
}

static uint32_t bell_count(void) { return __atomic_load_n(bell, __ATOMIC_ACQUIRE); }

// await_change returns once the bell has rung since it read seen, or at the
// deadline, if there is one.
static void await_change(uint32_t seen, const struct timespec *deadline) {
	syscall(SYS_futex, bell, FUTEX_WAIT_BITSET, seen, deadline, NULL, FUTEX_BITSET_MATCH_ANY);
}

// order returns the value of "what.function", or else of "what.*", or else 0.
static int order(const char *name, const char *what, const char *function) {
	char key[MAX_LINE];
	unsigned long long value;
	snprintf(key, sizeof key, "%s.%s", what, function);
	if (find_number(name, key, &value))
		return value;
	snprintf(key, sizeof key, "%s.*", what);
	return number_or_zero(name, key);
}

// misbehave hangs, crashes or returns an error if a test has asked for that.
static int misbehave(const char *name, const char *function) {
	for (uint32_t seen = bell_count(); order(name, "hang", function); seen = bell_count())
		await_change(seen, NULL);
	if (order(name, "crash", function)) {
		fprintf(stderr, "simulated crash in %s\n", function);
		abort();
	}
	return order(name, "fail", function);
}
