// The stand-in's entry points: those that package cuda resolves, and no others.
#include "standin.h"

static void make_uuid(int physical, uint8_t uuid[16]) {
	for (int i = 0; i < 16; i++) uuid[i] = 0x10 * i + physical;
}

// find_physical reads one entry of CUDA_VISIBLE_DEVICES: an index, or the start of a UUID.
static int find_physical(const char *entry) {
	char *end;
	long index = strtol(entry, &end, 10);
	if (end != entry && !*end) return index >= 0 && index < ctl->devices ? index : -1;
	for (int physical = 0; strlen(entry) > 5 && physical < ctl->devices; physical++) {
		uint8_t uuid[16];
		char text[48] = "GPU";
		make_uuid(physical, uuid);
		for (int i = 0; i < 16; i++) {
			sprintf(text + strlen(text), i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
		}
		if (!strncmp(text, entry, strlen(entry))) return physical;
	}
	return -1;
}

int cuInit(unsigned flags) {
	ENTER;
	REQUIRE(!flags, "flags must be 0");
	if (ctl->init_result || initialized) return ctl->init_result;
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	visible = 0;
	if (!list) {
		for (; visible < ctl->devices; visible++) devices[visible].physical = visible;
	} else {
		// The first entry that names no device ends the list.
		char *copy = strdup(list), *rest = copy, *entry;
		for (int physical; visible < MAX_DEVICES && (entry = strsep(&rest, ",")) && (physical = find_physical(entry)) >= 0;) {
			devices[visible++].physical = physical;
		}
		free(copy);
	}
	initialized = visible > 0;
	return initialized ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { ENTER; *version = 12090; return OK; }
int cuDeviceGetCount(int *count) { ENTER; *count = visible; return OK; }
int cuDeviceGet(int *d, int ordinal) { ENTER; REQUIRE_DEVICE(ordinal); *d = ordinal; return OK; }
int cuDeviceGetUuid_v2(uint8_t *uuid, int d) { ENTER; REQUIRE_DEVICE(d); make_uuid(devices[d].physical, uuid); return OK; }
int cuDeviceTotalMem_v2(size_t *size, int d) { ENTER; REQUIRE_DEVICE(d); *size = ctl->memory; return OK; }

int cuDeviceGetName(char *name, int length, int d) {
	ENTER;
	REQUIRE_DEVICE(d);
	snprintf(name, length, "Stand-in GPU %d", devices[d].physical);
	return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int d) {
	ENTER;
	REQUIRE_DEVICE(d);
	switch (attribute) {
	case 11: *value = MAX_PITCH; return OK;
	case 20: *value = ctl->exclusive ? 3 : 0; return OK;
	case 102: case 103: case 110: *value = attribute != ctl->lacks; return OK;
	}
	return violate(INVALID_VALUE, "unknown attribute");
}

int cuDeviceCanAccessPeer(int *can, int d, int peer) {
	ENTER;
	REQUIRE_DEVICE(d);
	REQUIRE_DEVICE(peer);
	*can = d != peer && !ctl->no_peer_access;
	return OK;
}

int cuDevicePrimaryCtxRetain(device **ctx, int d) {
	ENTER;
	REQUIRE_DEVICE(d);
	if (ctl->exclusive && ctl->taken) return DEVICE_UNAVAILABLE;
	(*ctx = &devices[d])->retains++;
	ADD(objects, 1);
	return OK;
}

int cuDevicePrimaryCtxRelease_v2(int d) {
	ENTER;
	REQUIRE_DEVICE(d);
	REQUIRE_ELSE(INVALID_CONTEXT, devices[d].retains, "release without a retain");
	devices[d].retains--;
	ADD(objects, -1);
	return OK;
}

int cuCtxSetCurrent(device *ctx) {
	ENTER;
	REQUIRE_ELSE(INVALID_CONTEXT, !ctx || (ctx >= devices && ctx < devices + visible), "not a context");
	context = ctx;
	return OK;
}

int cuCtxGetCurrent(device **ctx) {
	ENTER;
	*ctx = context;
	return OK;
}

int cuCtxSynchronize(void) {
	ENTER;
	REQUIRE_CONTEXT;
	EACH(s, streams) if (s->dev == context) drain(s, s->queued);
	return OK;
}

static size_t free_bytes(device *dev) { return ctl->memory - ctl->taken - dev->used; }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
	ENTER;
	REQUIRE_CONTEXT;
	*available = free_bytes(context);
	*total = ctl->memory;
	return OK;
}

static int check_properties(const properties *p) {
	static const uint8_t zeros[sizeof p->rest];
	REQUIRE(p->type == 1 && p->where.type == 1, "memory must be of the pinned type and on a device");
	REQUIRE_DEVICE(p->where.id);
	REQUIRE(p->handle_types == 0 || p->handle_types == 1, "unknown handle type");
	REQUIRE(!p->win32 && !p->compression && !memcmp(p->rest, zeros, sizeof zeros), "unused fields must be zero");
	REQUIRE_ELSE(NOT_SUPPORTED, ctl->lacks != 102 && !(ctl->lacks == 103 && p->handle_types) && !(ctl->lacks == 110 && p->rdma),
		"the device lacks the attribute for this");
	return OK;
}

int cuMemGetAllocationGranularity(size_t *size, const properties *p, int option) {
	ENTER;
	REQUIRE(option == 0 || option == 1, "unknown option");
	int result = check_properties(p);
	if (!result) *size = GRANULE;
	return result;
}

// reserve aligns no better than it is asked to.
static uint64_t reserve(size_t size, size_t alignment) {
	uint64_t at = (next_address + getpagesize() + alignment - 1) / alignment * alignment;
	next_address = at + size;
	return at;
}

int cuMemAddressReserve(uint64_t *at, size_t size, size_t alignment, uint64_t hint, uint64_t flags) {
	ENTER;
	REQUIRE(size && (size | hint) % getpagesize() == 0, "size and hint must be multiples of the page size");
	REQUIRE(!(alignment & (alignment - 1)) && !flags, "alignment must be a power of two and flags 0");
	if (size > 1ull << 47) return OUT_OF_MEMORY;
	*at = reserve(size, alignment ? alignment : 1);
	add_range(&reservations, *at, size);
	return OK;
}

int cuMemAddressFree(uint64_t at, size_t size) {
	ENTER;
	range *r = holding(reservations, at, size);
	REQUIRE(r && r->size == size, "not a whole reservation");
	REQUIRE(!meeting(mappings, at, size), "the range is still mapped");
	DROP(reservations, r);
	ADD(objects, -1);
	return OK;
}

// adopt takes over fd.
static memory *adopt(int fd, size_t size, device *dev) {
	void *bytes = fd < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (bytes == MAP_FAILED) {
		if (fd >= 0) close(fd);
		return NULL;
	}
	memory *m = calloc(1, sizeof *m);
	*m = (memory){.fd = fd, .dev = dev, .size = size, .bytes = bytes};
	PUSH(memories, m);
	return m;
}

static memory *create(size_t size, device *dev) {
	if (size > free_bytes(dev)) return NULL;
	char name[32];
	snprintf(name, sizeof name, "standin-%d", dev->physical);
	int fd = memfd_create(name, MFD_CLOEXEC);
	if (fd >= 0 && ftruncate(fd, size)) {
		close(fd);
		return NULL;
	}
	memory *m = adopt(fd, size, dev);
	if (!m) return NULL;
	// New memory is garbage. Spoiling the start of each granule shows that cheaply.
	for (size_t at = 0; at < size; at += GRANULE) memset(m->bytes + at, POISON, size - at < 256 ? size - at : 256);
	dev->used += size;
	ADD(device_bytes, size);
	return m;
}

static memory *find_memory(uint64_t handle) {
	EACH(m, memories) if (handle && m->handle == handle) return m;
	return NULL;
}

int cuMemCreate(uint64_t *handle, size_t size, const properties *p, uint64_t flags) {
	ENTER;
	REQUIRE(size && size % GRANULE == 0 && !flags, "size must be a multiple of the granularity and flags 0");
	int result = check_properties(p);
	if (result) return result;
	memory *m = create(size, &devices[p->where.id]);
	if (!m) return OUT_OF_MEMORY;
	m->exportable = p->handle_types;
	*handle = m->handle = next_handle++;
	ADD(objects, 1);
	return OK;
}

int cuMemRelease(uint64_t handle) {
	ENTER;
	memory *m = find_memory(handle);
	REQUIRE(m, "stale handle");
	m->handle = 0;
	ADD(objects, -1);
	return OK;
}

int cuMemMap(uint64_t at, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
	ENTER;
	memory *m = find_memory(handle);
	REQUIRE(m, "stale handle");
	REQUIRE(!offset && !flags && size == m->size, "a handle is mapped whole, with flags 0");
	REQUIRE(at % GRANULE == 0 && holding(reservations, at, size), "the range must be aligned and reserved");
	REQUIRE(!meeting(mappings, at, size), "the range is already mapped");
	add_range(&mappings, at, size)->mem = m;
	m->mappings++;
	return OK;
}

int cuMemSetAccess(uint64_t at, size_t size, const access_desc *list, size_t count) {
	ENTER;
	REQUIRE(count && whole(at, size), "access is set on whole mappings");
	for (const access_desc *a = list; a < list + count; a++) {
		REQUIRE(a->where.type == 1 && (a->flags == 0 || a->flags == 1 || a->flags == 3), "bad location or access");
		REQUIRE_DEVICE(a->where.id);
		EACH(r, mappings) {
			if (!overlaps(at, size, r->at, r->size)) continue;
			REQUIRE(r->mem->dev == &devices[a->where.id] || !ctl->no_peer_access, "the device cannot access its peer");
			r->access[a->where.id] = a->flags;
		}
	}
	return OK;
}

static void unmap(range *r) {
	r->mem->mappings--;
	DROP(mappings, r);
	ADD(objects, -1);
}

int cuMemUnmap(uint64_t at, size_t size) {
	ENTER;
	REQUIRE(whole(at, size), "only whole mappings are unmapped");
	REQUIRE(!busy(at, size), "queued work still uses the range");
	for (range *r; (r = meeting(mappings, at, size));) unmap(r);
	return OK;
}

int cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags) {
	ENTER;
	memory *m = find_memory(handle);
	REQUIRE(m, "stale handle");
	REQUIRE(type == 1 && !flags && m->exportable, "the descriptor type must be requested at creation");
	char path[40];
	snprintf(path, sizeof path, "/proc/self/fd/%d", m->fd);
	// Close-on-exec is left off, since the driver does not promise it.
	if ((*fd = open(path, O_RDWR)) < 0) return OPERATING_SYSTEM;
	return flock(*fd, LOCK_SH) ? OPERATING_SYSTEM : OK;
}

int cuMemImportFromShareableHandle(uint64_t *handle, void *shareable, int type) {
	ENTER;
	REQUIRE(type == 1 && (uintptr_t)shareable < 1u << 30, "the descriptor is passed by value");
	int fd = (int)(uintptr_t)shareable, physical;
	char path[40], target[64] = "";
	struct stat st;
	snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
	// No caller can tell a foreign file in advance, so this is no violation.
	if (readlink(path, target, sizeof target - 1) < 0 || sscanf(target, "/memfd:standin-%d", &physical) != 1 || fstat(fd, &st)) {
		return INVALID_VALUE;
	}
	for (device *dev = devices; dev < devices + visible; dev++) {
		if (dev->physical != physical) continue;
		memory *m = adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0), st.st_size, dev);
		if (!m) return OPERATING_SYSTEM;
		m->imported = m->exportable = 1;
		*handle = m->handle = next_handle++;
		ADD(objects, 1);
		return OK;
	}
	return INVALID_DEVICE;
}

int cuMemAlloc_v2(uint64_t *at, size_t size) {
	ENTER;
	REQUIRE_CONTEXT;
	REQUIRE(size, "size must not be 0");
	memory *m = create(size, context);
	if (!m) return OUT_OF_MEMORY;
	range *r = add_range(&mappings, *at = reserve(size, 256), size);
	r->mem = m;
	r->access[context - devices] = 3;
	m->mappings++;
	return OK;
}

int cuMemFree_v2(uint64_t at) {
	ENTER;
	REQUIRE_CONTEXT;
	range *r = holding(mappings, at, 1);
	REQUIRE(r && r->at == at && !meeting(reservations, at, 1), "not from cuMemAlloc");
	REQUIRE(!busy(at, r->size), "queued work still uses the range");
	unmap(r);
	return OK;
}

int cuMemHostAlloc(void **p, size_t size, unsigned flags) {
	ENTER;
	REQUIRE_CONTEXT;
	REQUIRE(size && flags < 8, "bad size or flags");
	void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
	memset(*p = bytes, POISON, size < 256 ? size : 256);
	range *r = add_range(&buffers, (uintptr_t)bytes, size);
	for (int d = 0; d < visible; d++) r->access[d] = (flags & 1) || context == &devices[d];
	return OK;
}

int cuMemFreeHost(void *p) {
	ENTER;
	REQUIRE_CONTEXT;
	range *r = holding(buffers, (uintptr_t)p, 1);
	REQUIRE(r && r->at == (uintptr_t)p, "not a pinned buffer");
	REQUIRE(!busy(r->at, r->size), "queued work still uses the buffer");
	munmap(p, r->size);
	DROP(buffers, r);
	ADD(objects, -1);
	return OK;
}

static int is_stream(stream *s) {
	EACH(t, streams) if (t == s) return s->open;
	return 0;
}

static int is_event(event *e) {
	EACH(f, events) if (f == e) return 1;
	return 0;
}

#define REQUIRE_STREAM(s) REQUIRE_ELSE(INVALID_HANDLE, is_stream(s), "not a live stream; the default stream is not offered")
#define REQUIRE_EVENT(e) REQUIRE_ELSE(INVALID_HANDLE, is_event(e), "not a live event")

static int submit(stream *s, op o) {
	REQUIRE_CONTEXT;
	REQUIRE_STREAM(s);
	REQUIRE_ELSE(INVALID_HANDLE, s->dev == context, "the stream belongs to another context");
	if (o.kind == TO_DEVICE || o.kind == TO_HOST) {
		range *r = holding(buffers, o.kind == TO_HOST ? o.dst : o.src, o.size);
		REQUIRE(r && r->access[context - devices], "host memory must be pinned for this context");
	}
	REQUIRE(o.kind != WITHIN || !overlaps(o.dst, o.size, o.src, o.size), "source and destination overlap");
	if ((o.kind != TO_HOST && !reachable(context, o.dst, o.size, 3)) ||
		((o.kind == TO_HOST || o.kind == WITHIN) && !reachable(context, o.src, o.size, 1))) {
		// As on a GPU, this call succeeds and every later one fails.
		sticky = violate(ILLEGAL_ADDRESS, "the device has no access to the range");
		return OK;
	}
	enqueue(s, o);
	return OK;
}

int cuMemcpyHtoDAsync_v2(uint64_t dst, const void *src, size_t size, stream *s) {
	ENTER;
	return submit(s, (op){.kind = TO_DEVICE, .dst = dst, .src = (uintptr_t)src, .size = size});
}

int cuMemcpyDtoHAsync_v2(void *dst, uint64_t src, size_t size, stream *s) {
	ENTER;
	return submit(s, (op){.kind = TO_HOST, .dst = (uintptr_t)dst, .src = src, .size = size});
}

int cuMemcpyDtoDAsync_v2(uint64_t dst, uint64_t src, size_t size, stream *s) {
	ENTER;
	return submit(s, (op){.kind = WITHIN, .dst = dst, .src = src, .size = size});
}

static uint64_t first_byte(const copy_side *s) {
	return (s->type == MEMORY_HOST ? s->host : s->device) + s->y * s->pitch + s->x;
}

static int check_side(const copy_side *s, size_t width) {
	REQUIRE(s->type == MEMORY_HOST || s->type == MEMORY_DEVICE, "only host and device memory are offered");
	REQUIRE(s->pitch >= width + s->x, "a pitch is at least the width and the x offset");
	REQUIRE(s->pitch <= MAX_PITCH, "a pitch is at most the device's limit");
	return OK;
}

int cuMemcpy2DAsync_v2(const copy_2d *c, stream *s) {
	ENTER;
	REQUIRE(c->width && c->height, "the copy must not be empty");
	REQUIRE(c->src.type != MEMORY_HOST || c->dst.type != MEMORY_HOST, "copies within the host are not offered");
	int result = check_side(&c->src, c->width);
	if (!result) result = check_side(&c->dst, c->width);
	if (result) return result;
	op row = {.kind = WITHIN, .dst = first_byte(&c->dst), .src = first_byte(&c->src), .size = c->width};
	if (c->src.type == MEMORY_HOST) row.kind = TO_DEVICE;
	if (c->dst.type == MEMORY_HOST) row.kind = TO_HOST;
	if (row.kind == WITHIN) {
		size_t last = c->height - 1;
		REQUIRE(!overlaps(row.dst, last * c->dst.pitch + c->width, row.src, last * c->src.pitch + c->width),
			"source and destination overlap");
		// The driver may refuse pitches that cuMemAllocPitch would not choose. No
		// caller can tell in advance, so this is no violation.
		if ((c->src.pitch | c->dst.pitch) % PITCH_UNIT) return INVALID_VALUE;
	}
	for (size_t i = 0; i < c->height && !result; i++) {
		result = submit(s, row);
		row.dst += c->dst.pitch;
		row.src += c->src.pitch;
	}
	return result;
}

int cuMemsetD8Async(uint64_t dst, uint8_t value, size_t size, stream *s) {
	ENTER;
	return submit(s, (op){.kind = SET, .dst = dst, .src = value, .size = size});
}

int cuStreamCreate(stream **out, unsigned flags) {
	ENTER;
	REQUIRE_CONTEXT;
	REQUIRE(flags < 2, "unknown flags");
	stream *s = *out = calloc(1, sizeof *s);
	*s = (stream){.dev = context, .open = 1};
	PUSH(streams, s);
	ADD(objects, 1);
	return OK;
}

int cuStreamSynchronize(stream *s) { ENTER; REQUIRE_STREAM(s); drain(s, s->queued); return OK; }

// A destroyed stream stays listed, since its work and its events live on.
int cuStreamDestroy_v2(stream *s) { ENTER; REQUIRE_STREAM(s); s->open = 0; ADD(objects, -1); return OK; }

int cuStreamWaitEvent(stream *s, event *e, unsigned flags) {
	ENTER;
	REQUIRE_STREAM(s);
	REQUIRE_EVENT(e);
	REQUIRE(!flags, "flags must be 0");
	if (e->on) enqueue(s, (op){.kind = WAIT, .other = e->on, .src = e->position});
	return OK;
}

int cuEventCreate(event **out, unsigned flags) {
	ENTER;
	REQUIRE_CONTEXT;
	REQUIRE(flags < 8, "unknown flags");
	event *e = *out = calloc(1, sizeof *e);
	e->dev = context;
	PUSH(events, e);
	ADD(objects, 1);
	return OK;
}

int cuEventRecord(event *e, stream *s) {
	ENTER;
	REQUIRE_EVENT(e);
	REQUIRE_STREAM(s);
	REQUIRE_ELSE(INVALID_HANDLE, e->dev == s->dev, "the event and the stream differ in context");
	e->on = s;
	e->position = s->queued;
	e->polled = 0;
	return OK;
}

// Pending work runs at the second poll, so that a polling loop both waits and ends.
int cuEventQuery(event *e) {
	ENTER;
	REQUIRE_EVENT(e);
	if (e->on && e->on->done < e->position && !e->polled++) return NOT_READY;
	if (e->on) drain(e->on, e->position);
	return OK;
}

int cuEventSynchronize(event *e) { ENTER; REQUIRE_EVENT(e); if (e->on) drain(e->on, e->position); return OK; }
int cuEventDestroy_v2(event *e) { ENTER; REQUIRE_EVENT(e); DROP(events, e); ADD(objects, -1); return OK; }

_Static_assert(__COUNTER__ <= MAX_ENTRIES, "the control block is too small");
