/* The calls of CUDA's driver and runtime that torch_memory_saver makes, over the host's own pages.
 * An unmapped range faults when it is touched, and a new mapping is full of poison. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static size_t mapped, host_allocations;
size_t mapped_bytes(void) { return mapped; }
size_t pinnings(void) { return host_allocations; }

int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 0; }
int cuGetErrorString(int error, const char **text) { *text = "error"; return 0; }
int cuMemGetAllocationGranularity(size_t *size, void *properties, int option) {
    *size = 2 << 20;
    return 0;
}
int cuMemCreate(uint64_t *handle, size_t size, void *properties, uint64_t flags) {
    mapped += *handle = size;
    return 0;
}
int cuMemRelease(uint64_t handle) { mapped -= handle; return 0; }
int cuMemAddressReserve(void **address, size_t size, size_t alignment, void *hint, uint64_t flags) {
    *address = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *address == MAP_FAILED;
}
int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }
int cuMemMap(void *address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
    if (mprotect(address, size, PROT_READ | PROT_WRITE)) return 1;
    memset(address, 0xFF, size);
    return 0;
}
int cuMemUnmap(void *address, size_t size) { return mprotect(address, size, PROT_NONE); }
int cuMemSetAccess(void *address, size_t size, void *access, size_t count) { return 0; }

int cudaMalloc(void **address, size_t size) { return !(*address = malloc(size)); }
int cudaFree(void *address) { free(address); return 0; }
int cudaMallocHost(void **address, size_t size) {
    host_allocations++;
    return !(*address = malloc(size));
}
int cudaFreeHost(void *address) { free(address); return 0; }
int cudaMemcpy(void *to, void *from, size_t size, int kind) { memcpy(to, from, size); return 0; }
int cudaDeviceSynchronize(void) { return 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaSetDevice(int device) { return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1ul << 30; return 0; }
const char *cudaGetErrorString(int error) { return "error"; }
