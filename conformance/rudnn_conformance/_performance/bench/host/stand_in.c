/* CUDA without a GPU, for timing the host. It reports two H100s whose memory is the host's, and runs no kernel.
   Any function that is not here succeeds and does nothing: see stand_in.py. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda.h"
#include "driver_types.h"

enum { DEVICES = 2, MULTIPROCESSORS = 132, SHARED_BYTES = 232448, REGISTERS = 65536, THREADS = 1024 };
static const size_t MEMORY_BYTES = (size_t)80 << 30;

/* As in CUDA, a thread has no context until it picks a device or launches. */
static __thread int device, has_context;

static void *new_handle(void) { return calloc(1, 4096); }

/* Devices */

int cudaGetDeviceCount(int *count) { return *count = DEVICES, 0; }
int cudaGetDevice(int *index) { return *index = device, 0; }
int cudaSetDevice(int index) { return device = index, has_context = 1, 0; }
int cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
const char *cudaGetErrorString(int error) { return "an error of rudnn's stand-in for CUDA"; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in for an H100",
        .major = 9,
        .totalGlobalMem = MEMORY_BYTES,
        .multiProcessorCount = MULTIPROCESSORS,
        .l2CacheSize = 50 << 20,
        .warpSize = 32,
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = SHARED_BYTES,
        .sharedMemPerMultiprocessor = 228 << 10,
        .maxThreadsPerBlock = THREADS,
        .maxThreadsPerMultiProcessor = 2 * THREADS,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {THREADS, THREADS, 64},
        .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
    };
    return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int index) /* its name before CUDA 13 */
    __attribute__((alias("cudaGetDeviceProperties")));

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice index) {
    static const int answers[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = MULTIPROCESSORS,
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = REGISTERS,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = SHARED_BYTES,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
    };
    return *value = answers[attribute], 0;
}
int cudaDeviceGetAttribute(int *value, int attribute, int index) {
    return cuDeviceGetAttribute(value, attribute, index);
}

CUresult cuDeviceGet(CUdevice *handle, int index) { return *handle = index, 0; }
CUresult cuCtxGetDevice(CUdevice *handle) { return *handle = device, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = has_context ? (CUcontext)&device : NULL, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return has_context = context != NULL, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice index) { return *context = (CUcontext)&device, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = cudaGetErrorString(error), 0; }

/* Memory. torch caches what it allocates, so nothing is given back. */

int cudaMalloc(void **address, size_t bytes) {
    *address = mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *address == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}
int cudaHostAlloc(void **address, size_t bytes, unsigned flags) { return cudaMalloc(address, bytes); }
int cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = MEMORY_BYTES, 0; }
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    return *(CUdeviceptr *)value = address, 0;
}

/* Streams */

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority) { return *stream = new_handle(), 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = cudaStreamCaptureStatusNone, 0; }

/* torch's kernels */

void **__cudaRegisterFatBinary(void *binary) { return calloc(1, sizeof(void *)); }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS, .binaryVersion = 90, .ptxVersion = 90};
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 1, 0; }

int cublasCreate_v2(void **handle) { return *handle = new_handle(), 0; }
int cublasLtCreate(void **handle) { return *handle = new_handle(), 0; }
int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *product, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results,
    int *found) {
    return *found = 1, 0;
}

/* torch asks for the driver's functions by name. */
void *dlsym(void *library, const char *name);
static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags, int *status) {
    *function = dlsym(NULL, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

/* Triton's kernels */

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = new_handle(), 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)module, 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS : 0, 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    return !has_context ? CUDA_ERROR_INVALID_CONTEXT : (uintptr_t)address % 16 ? CUDA_ERROR_INVALID_VALUE : 0;
}
