/* A stand-in for libcuda.so.1, for machines with no GPU. NVIDIA's real bindings load it.
 *
 * Device memory is a file in $STAND_IN_GPU. Like the driver, it needs a current context in the
 * calling thread, keeps copies inside an allocation, and will not open a process's own handle.
 * Its device addresses cannot be read from the host: that is a crash, as on a GPU.
 *
 * NVIDIA leaves it undefined to use memory that its exporter has freed. Here an allocation goes
 * with its process, and a copy from it is then a fault that every later call repeats. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, BAD_VALUE, NO_MEMORY, BAD_DEVICE = 101, NO_CONTEXT = 201, BAD_HANDLE = 400 };
enum { ILLEGAL_ADDRESS = 700 };
#define ON_DEVICE (1ULL << 62)
#define NEEDS_CONTEXT if (fault || !depth) return fault ?: NO_CONTEXT
#define MOST 64

typedef struct { int pid, number; char rest[56]; } Handle;
typedef struct { uint64_t base, size; int file, is_imported; } Allocation;
static Allocation held[MOST];
static int count;
static __thread int depth;
int fault; /* a test may set it */

/* An exporter holds its file's lock for life. */
static int is_freed(int file) { return !flock(file, LOCK_SH | LOCK_NB) && !flock(file, LOCK_UN); }

static int map(Handle handle, uint64_t new_size, uint64_t *address) {
  char path[4096];
  snprintf(path, sizeof path, "%s/gpu-%d-%d", getenv("STAND_IN_GPU"), handle.pid, handle.number);
  int file = open(path, O_RDWR | O_CLOEXEC | (new_size ? O_CREAT : 0), 0600);
  if (file < 0 || (new_size && ftruncate(file, new_size)) || count == MOST) return BAD_HANDLE;
  if (new_size ? flock(file, LOCK_EX) : is_freed(file)) return close(file), BAD_HANDLE;
  uint64_t size = lseek(file, 0, SEEK_END);
  *address = ON_DEVICE | (uint64_t)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  held[count++] = (Allocation){*address, size, file, !new_size};
  return OK;
}

static Allocation *find(uint64_t address, uint64_t size) {
  for (Allocation *each = held; each < held + count; each++)
    if (each->base <= address && address + size <= each->base + each->size) return each;
  return 0;
}

int cuInit(unsigned flags) { return flags ? BAD_VALUE : OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *devices) { *devices = 2; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal < 2 ? OK : BAD_DEVICE; }
int cuDeviceGetUuid(char *uuid, int device) {
  snprintf(memset(uuid, 0, 16), 16, "%d%s", device, getenv("STAND_IN_HOST") ?: "");
  return OK;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = held + device; return OK; }
int cuCtxPushCurrent(void *context) { return context ? depth++, OK : NO_CONTEXT; }
int cuCtxPopCurrent(void **context) { return depth ? *context = held, depth--, OK : NO_CONTEXT; }
int cuStreamCreate(void **stream, unsigned flags) { NEEDS_CONTEXT; *stream = held; return OK; }
int cuStreamSynchronize(void *stream) { NEEDS_CONTEXT; return OK; }

int cuMemAlloc(uint64_t *address, size_t size) {
  NEEDS_CONTEXT;
  return size > 1 << 30 ? NO_MEMORY : map((Handle){getpid(), count}, size, address);
}

int cuIpcGetMemHandle(Handle *handle, uint64_t address) {
  NEEDS_CONTEXT;
  if (!find(address, 1)) return BAD_VALUE;
  *handle = (Handle){getpid(), find(address, 1) - held};
  return OK;
}

int cuIpcOpenMemHandle(uint64_t *address, Handle handle, unsigned flags) {
  NEEDS_CONTEXT;
  return flags != 1 ? BAD_VALUE : handle.pid == getpid() ? NO_CONTEXT : map(handle, 0, address);
}

int cuIpcCloseMemHandle(uint64_t address) {
  NEEDS_CONTEXT;
  Allocation *found = find(address, 1);
  if (!found || found->base != address) return BAD_VALUE;
  munmap((void *)(address ^ ON_DEVICE), found->size);
  close(found->file);
  *found = (Allocation){0};
  return OK;
}

int cuMemGetAddressRange(uint64_t *base, size_t *size, uint64_t address) {
  NEEDS_CONTEXT;
  if (!find(address, 1)) return BAD_VALUE;
  *base = find(address, 1)->base, *size = find(address, 1)->size;
  return OK;
}

int cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, void *stream) {
  NEEDS_CONTEXT;
  if ((target & ON_DEVICE && !find(target, size)) || (source & ON_DEVICE && !find(source, size)))
    return BAD_VALUE;
  Allocation *from = find(source, size);
  if (from && from->is_imported && is_freed(from->file)) return fault = ILLEGAL_ADDRESS;
  memcpy((void *)(target & ~ON_DEVICE), (void *)(source & ~ON_DEVICE), size);
  return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (found) *found = !*function;
  return OK;
}
