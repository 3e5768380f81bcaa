/* The CUDA runtime, preloaded under a real CUDA build of torch.
 *
 * Device memory is host memory. Copies move real data, and kernels do nothing. As in CUDA, the first call fixes the
 * mask, a forked child of a started process is refused, and a device gets its context when it is first used.
 */
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "gpus.h"
#include "queue.h"

#define MEMORY (80L << 30)
#define MULTIPROCESSORS 132
#define COMPUTE_CAPABILITY 9

#define TRY(call)                \
  do {                           \
    cudaError_t error = (call);  \
    if (error) return error;     \
  } while (0)

/* Devices and contexts. */

static pid_t started_in;
static int device_count, physical[MAX_GPUS], has_context[MAX_GPUS];
static __thread int current;

static void start_once(void) {
  started_in = getpid();
  device_count = visible_gpus(physical);
  open("/dev/nvidiactl", O_RDONLY | O_CLOEXEC);
  start_queue();
}

static cudaError_t start(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
  if (started_in != getpid()) return cudaErrorInitializationError;
  return device_count ? cudaSuccess : cudaErrorNoDevice;
}

static cudaError_t open_context(void) {
  TRY(start());
  has_context[current] = 1;
  return cudaSuccess;
}

int current_device(void) { return current; }
int current_physical_gpu(void) { return physical[current]; }

cudaError_t cudaGetDeviceCount(int *count) {
  cudaError_t error = start();
  *count = error ? 0 : device_count;
  return error;
}

cudaError_t cudaGetDevice(int *device) {
  *device = current;
  return start();
}

cudaError_t cudaSetDevice(int device) {
  TRY(start());
  if (device < 0 || device >= device_count) return cudaErrorInvalidDevice;
  current = device;
  return open_context();
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  TRY(start());
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in GPU",
      .uuid.bytes = {physical[device] + 1},
      .pciBusID = physical[device],
      .major = COMPUTE_CAPABILITY,
      .totalGlobalMem = MEMORY,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 1024},
      .maxGridSize = {INT_MAX, 65535, 65535},
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 227 << 10,
      .sharedMemPerMultiprocessor = 227 << 10,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = 0;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = COMPUTE_CAPABILITY;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = MULTIPROCESSORS;
  return start();
}

/* The driver's functions that torch asks the runtime for, or finds in libcuda.so.1. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = has_context[current] ? &has_context[current] : NULL;
  return 0;
}

static int do_nothing(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = do_nothing;
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
  if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

/* Memory. It is never given back. */

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY;
  return open_context();
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  TRY(open_context());
  *pointer = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return cudaMalloc(pointer, size); }

cudaError_t cudaFree(void *pointer) { return cudaDeviceSynchronize(); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  memset(attributes, 0, sizeof *attributes);
  return cudaSuccess;
}

static void copy(const Work *work) { memmove(work->to, work->from, work->size); }

/* As for pageable memory: the host's data is read at once, and a copy to the host waits for the GPU. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  TRY(open_context());
  Work work = {copy, to, from, size};
  if (kind == cudaMemcpyHostToDevice && !is_capturing()) work.from = work.owned = memcpy(malloc(size), from, size);
  enqueue(work);
  return kind == cudaMemcpyDeviceToHost ? cudaDeviceSynchronize() : cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, NULL));
  return cudaDeviceSynchronize();
}

static void fill(const Work *work) { memset(work->to, work->argument, work->size); }

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  TRY(open_context());
  return enqueue((Work){fill, to, .size = size, .argument = value});
}

/* Streams. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = malloc(1);
  return open_context();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceSynchronize(void) {
  TRY(open_context());
  wait_for(take_ticket());
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaDeviceSynchronize(); }

cudaError_t cudaStreamQuery(cudaStream_t stream) { return is_done(take_ticket()) ? cudaSuccess : cudaErrorNotReady; }

/* Events. */

struct CUevent_st {
  long ticket;
  int is_timed;
  struct timespec time; /* at which the GPU has come to it */
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  (*event)->is_timed = !(flags & cudaEventDisableTiming);
  return open_context();
}

static void note_time(const Work *work) { clock_gettime(CLOCK_MONOTONIC, work->to); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->is_timed && !is_capturing()) enqueue((Work){note_time, .to = &event->time});
  event->ticket = take_ticket();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return is_done(event->ticket) ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_for(event->ticket);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) {
  *milliseconds = (to->time.tv_sec - from->time.tv_sec) * 1e3 + (to->time.tv_nsec - from->time.tv_nsec) / 1e6;
  return cudaSuccess;
}

/* Kernels. */

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return open_context();
}

static void take_time(const Work *work) { usleep(work->size); }

/* For a test's program, through ctypes: a kernel that keeps the GPU busy for this long. */
int stand_in_kernel(long microseconds) { return enqueue((Work){take_time, .size = microseconds}); }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int version = COMPUTE_CAPABILITY * 10;
  *attributes = (struct cudaFuncAttributes){.ptxVersion = version, .binaryVersion = version, .maxThreadsPerBlock = 1024};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int block_size,
                                                                   size_t shared, unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

int cublasCreate_v2(void **handle) {
  *handle = malloc(1);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}
