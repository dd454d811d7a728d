// A strict stand-in for libcuda.so.1, for tests. This part has the state and the
// bookkeeping round every call; standin.c has the entry points.
//
// It refuses whatever the driver's documentation forbids or leaves unclear, and
// records each such refusal as a violation.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100,
	INVALID_DEVICE = 101, INVALID_CONTEXT = 201, OPERATING_SYSTEM = 304, INVALID_HANDLE = 400, NOT_READY = 600,
	ILLEGAL_ADDRESS = 700, CONTEXT_IS_DESTROYED = 709, NOT_SUPPORTED = 801,
};
enum { MAX_DEVICES = 16, MAX_ENTRIES = 64, GRANULE = 2 << 20, POISON = 0xa5 };
enum { MAX_PITCH = INT32_MAX, PITCH_UNIT = 512, MEMORY_HOST = 1, MEMORY_DEVICE = 2 };

// The control block is a file beside the library, mapped by the test and by
// every process that loads the library. control in standin.go mirrors it.
typedef struct {
	int64_t devices, memory, init_result, lacks, taken, no_peer_access, exclusive;
	int64_t fail_first, fail_last, fail_code; // a range of call numbers
	int64_t calls, violations, device_bytes, objects;
	char violation[256];
	struct { char name[56]; int64_t count; } entries[MAX_ENTRIES];
} control;

typedef struct { int32_t type, id; } location;
typedef struct { int32_t type, handle_types; location where; void *win32; uint8_t compression, rdma, rest[6]; } properties;
typedef struct { location where; int32_t flags; } access_desc;
typedef struct { size_t x, y; int32_t type; uint64_t host, device; void *array; size_t pitch; } copy_side;
typedef struct { copy_side src, dst; size_t width, height; } copy_2d;
_Static_assert(sizeof(copy_2d) == 128, "CUDA_MEMCPY2D has 128 bytes");

typedef struct { int physical, retains; int64_t used; } device; // also its own primary context

// Physical memory is a memfd. An export reopens it and takes a shared flock, which
// lasts while any copy of that descriptor does, in any process.
typedef struct memory {
	struct memory *next;
	uint64_t handle; // 0 once released
	int fd, mappings, exportable, imported;
	device *dev;
	size_t size;
	uint8_t *bytes;
} memory;

// A range is a reservation, a mapping or a pinned host buffer.
typedef struct range {
	struct range *next;
	uint64_t at;
	size_t size;
	memory *mem;
	uint8_t access[MAX_DEVICES];
} range;

// Work is queued, and runs only when someone waits for it.
typedef struct stream stream;
typedef struct op {
	struct op *next;
	enum { TO_DEVICE, TO_HOST, WITHIN, SET, WAIT } kind;
	uint64_t dst, src; // for SET, src is the value; for WAIT, the position in other
	size_t size;
	stream *other;
} op;
struct stream { stream *next; device *dev; int open; op *head, *tail; uint64_t queued, done; };
typedef struct event { struct event *next; device *dev; stream *on; uint64_t position; int polled; } event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static control *ctl;
static const char *current_call;
static int initialized, visible, sticky;
static device devices[MAX_DEVICES];
static __thread device *context;
static memory *memories;
static range *reservations, *mappings, *buffers;
static stream *streams;
static event *events;
static uint64_t next_handle = 1;
// No CPU can dereference these addresses.
static uint64_t next_address = 0x4000000000000000;

#define ADD(field, n) __atomic_add_fetch(&ctl->field, (n), __ATOMIC_SEQ_CST)
#define GET(field) ADD(field, 0)
#define EACH(x, list) for (__typeof__(list) x = (list); x; x = x->next)
#define PUSH(list, x) ((x)->next = (list), (list) = (x))
#define DROP(list, x) do { \
	__typeof__(list) *link = &(list); \
	while (*link != (x)) link = &(*link)->next; \
	*link = (x)->next; \
	free(x); \
} while (0)

__attribute__((constructor)) static void load_control(void) {
	Dl_info self;
	char path[4200];
	if (!dladdr((void *)load_control, &self)) return;
	snprintf(path, sizeof path, "%s.control", self.dli_fname);
	int fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0) return;
	void *p = mmap(NULL, sizeof *ctl, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (p != MAP_FAILED) ctl = p;
	close(fd);
}

static int violate(int code, const char *rule) {
	if (ADD(violations, 1) == 1) snprintf(ctl->violation, sizeof ctl->violation, "%s: %s", current_call, rule);
	return code;
}

// reap frees memory that has no handle, mapping or exported descriptor left.
static void reap(void) {
	for (memory *m = memories, *next; m; m = next) {
		next = m->next;
		if (m->handle || m->mappings || (!m->imported && flock(m->fd, LOCK_EX | LOCK_NB))) continue;
		if (!m->imported) {
			m->dev->used -= m->size;
			ADD(device_bytes, -(int64_t)m->size);
		}
		munmap(m->bytes, m->size);
		close(m->fd);
		DROP(memories, m);
	}
}

static void leave(int *unused) {
	(void)unused;
	reap();
	pthread_mutex_unlock(&lock);
}

static int enter(const char *name, int slot) {
	pthread_mutex_lock(&lock);
	if (!ctl) return OPERATING_SYSTEM;
	current_call = name;
	if (!ctl->entries[slot].name[0]) strcpy(ctl->entries[slot].name, name);
	ADD(entries[slot].count, 1);
	int64_t n = ADD(calls, 1);
	if (GET(fail_first) <= n && n <= GET(fail_last)) return ctl->fail_code;
	if (!initialized && strcmp(name, "cuInit")) return violate(NOT_INITIALIZED, "cuInit must come first");
	reap();
	return sticky;
}

// ENTER starts every entry point, and unlocks on every way out.
#define ENTER \
	__attribute__((cleanup(leave))) int entered = enter(__func__, __COUNTER__); \
	if (entered) return entered
#define REQUIRE_ELSE(code, condition, rule) do { if (!(condition)) return violate(code, rule); } while (0)
#define REQUIRE(condition, rule) REQUIRE_ELSE(INVALID_VALUE, condition, rule)
#define REQUIRE_DEVICE(d) REQUIRE_ELSE(INVALID_DEVICE, (d) >= 0 && (d) < visible, "no such device")
#define REQUIRE_CONTEXT \
	REQUIRE_ELSE(INVALID_CONTEXT, context, "this thread has no current context"); \
	REQUIRE_ELSE(CONTEXT_IS_DESTROYED, context->retains, "the current context has been released")

static int overlaps(uint64_t a, size_t an, uint64_t b, size_t bn) { return a < b + bn && b < a + an; }

static range *holding(range *list, uint64_t at, size_t size) {
	EACH(r, list) if (r->at <= at && at - r->at < r->size && size <= r->size - (at - r->at)) return r;
	return NULL;
}

static range *meeting(range *list, uint64_t at, size_t size) {
	EACH(r, list) if (overlaps(at, size, r->at, r->size)) return r;
	return NULL;
}

static range *add_range(range **list, uint64_t at, size_t size) {
	range *r = calloc(1, sizeof *r);
	r->at = at;
	r->size = size;
	PUSH(*list, r);
	ADD(objects, 1);
	return r;
}

// whole reports whether the bytes are exactly some adjacent mappings.
static int whole(uint64_t at, size_t size) {
	uint64_t end = at + size;
	for (range *r; at < end; at += r->size) {
		if (!(r = holding(mappings, at, 1)) || r->at != at) return 0;
	}
	return size && at == end;
}

// reachable reports whether dev has the given access to all of the bytes.
static int reachable(device *dev, uint64_t at, size_t size, int access) {
	for (uint64_t end = at + size; at < end;) {
		range *r = holding(mappings, at, 1);
		if (!r || (r->access[dev - devices] & access) != access) return 0;
		at = r->at + r->size;
	}
	return 1;
}

// busy reports whether queued work uses any of the bytes, on the host or a device.
static int busy(uint64_t at, size_t size) {
	EACH(s, streams) EACH(o, s->head) {
		if (o->kind == WAIT) continue;
		if (overlaps(at, size, o->dst, o->size) || (o->kind != SET && overlaps(at, size, o->src, o->size))) return 1;
	}
	return 0;
}

// locate returns the byte behind a device address, and cuts *size at its mapping's end.
static uint8_t *locate(uint64_t at, size_t *size) {
	range *r = holding(mappings, at, 1);
	if (*size > r->at + r->size - at) *size = r->at + r->size - at;
	return r->mem->bytes + (at - r->at);
}

static void run(op *o) {
	for (size_t done = 0, n; done < o->size; done += n) {
		n = o->size - done;
		uint8_t *dst = o->kind == TO_HOST ? (uint8_t *)(o->dst + done) : locate(o->dst + done, &n);
		if (o->kind != SET) {
			uint8_t *src = o->kind == TO_DEVICE ? (uint8_t *)(o->src + done) : locate(o->src + done, &n);
			memmove(dst, src, n);
		} else if (o->src || ((uintptr_t)dst | n) % getpagesize() || madvise(dst, n, MADV_REMOVE)) {
			// Whole pages are zeroed by dropping them, so that large regions cost nothing.
			memset(dst, (int)o->src, n);
		}
	}
}

static void drain(stream *s, uint64_t position) {
	while (s->done < position) {
		op *o = s->head;
		if (o->kind == WAIT) drain(o->other, o->src);
		else run(o);
		s->head = o->next;
		s->done++;
		free(o);
	}
}

static void enqueue(stream *s, op work) {
	op *o = malloc(sizeof *o);
	*o = work;
	if (s->head) s->tail->next = o;
	else s->head = o;
	s->tail = o;
	s->queued++;
}
