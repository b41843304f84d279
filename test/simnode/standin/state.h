// How the stand-in libraries read the node: key=value files in ../sim, relative
// to the library. See state.go.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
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
static uint64_t *calls;      // counts NVML's calls, if a benchmark has asked for that

static FILE *open_state(const char *name, const char *mode) {
	char path[MAX_PATH];
	snprintf(path, sizeof path, "%s/%s", state_dir, name);
	return fopen(path, mode);
}

// map_state shares the start of a file with the node, or returns NULL.
static void *map_state(const char *name, size_t size, int protection) {
	FILE *file = open_state(name, protection & PROT_WRITE ? "r+e" : "re");
	if (!file)
		return NULL;
	void *mapped = mmap(NULL, size, protection, MAP_SHARED, fileno(file), 0);
	fclose(file);
	return mapped == MAP_FAILED ? NULL : mapped;
}

__attribute__((constructor)) static void find_state(void) {
	Dl_info self;
	char path[PATH_MAX];
	if (!dladdr(state_dir, &self) || !realpath(self.dli_fname, path))
		return;
	*strrchr(path, '/') = '\0';
	snprintf(state_dir, sizeof state_dir, "%s/../sim", path);
	bell = map_state("bell", sizeof *bell, PROT_READ);
	calls = map_state("calls", sizeof *calls, PROT_READ | PROT_WRITE);
}

// read_state returns a newline and then a file's text, for the caller to free.
static char *read_state(const char *name) {
	char *text;
	size_t size;
	FILE *to = open_memstream(&text, &size), *from = open_state(name, "re");
	fputc('\n', to);
	for (int c; from && (c = getc_unlocked(from)) != EOF;)
		putc_unlocked(c, to);
	if (from)
		fclose(from);
	fclose(to);
	return text;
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

static uint32_t bell_count(void) { return __atomic_load_n(bell, __ATOMIC_ACQUIRE); }

// A file is read again only once the bell has rung. Otherwise the stand-in's own
// work would be most of what a benchmark sees.
static struct copy {
	char name[16];
	uint32_t rung;
	char *text;     // starts with a newline
	int has_orders; // for misbehave
} copies[MAX_GPUS + 8];
static pthread_mutex_t copies_lock = PTHREAD_MUTEX_INITIALIZER;

static const struct copy *copy_of(const char *name) {
	struct copy *copy = copies;
	while (copy->text && strcmp(copy->name, name) != 0 && copy + 1 < copies + sizeof copies / sizeof *copies)
		copy++;
	uint32_t rung = bell ? bell_count() : copy->rung + 1;
	if (copy->text && copy->rung == rung && strcmp(copy->name, name) == 0)
		return copy;

	free(copy->text);
	copy->text = read_state(name);
	copy->has_orders = strstr(copy->text, "\nhang.") || strstr(copy->text, "\ncrash.") || strstr(copy->text, "\nfail.");
	snprintf(copy->name, sizeof copy->name, "%s", name);
	copy->rung = rung;
	return copy;
}

static int has_orders(const char *name) {
	pthread_mutex_lock(&copies_lock);
	int has = copy_of(name)->has_orders;
	pthread_mutex_unlock(&copies_lock);
	return has;
}

static int find_text(const char *name, const char *key, char value[MAX_LINE]) {
	char start[MAX_LINE + 2];
	int length = snprintf(start, sizeof start, "\n%s=", key);
	pthread_mutex_lock(&copies_lock);
	const char *found = strstr(copy_of(name)->text, start);
	if (found)
		snprintf(value, MAX_LINE, "%.*s", (int)strcspn(found + length, "\n"), found + length);
	pthread_mutex_unlock(&copies_lock);
	return found != NULL;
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
	if (!has_orders(name))
		return 0;
	for (uint32_t seen = bell_count(); order(name, "hang", function); seen = bell_count())
		await_change(seen, NULL);
	if (order(name, "crash", function)) {
		fprintf(stderr, "simulated crash in %s\n", function);
		abort();
	}
	return order(name, "fail", function);
}
