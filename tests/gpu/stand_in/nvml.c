/* libnvidia-ml.so.1, as far as torch needs it to count GPUs, and `status` to show them. It lists no processes. */
#include "gpus.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = installed_gpus();
  return SUCCESS;
}

/* A handle is the GPU's number plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, long *handle) {
  *handle = gpu + 1;
  return gpu < installed_gpus() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
  gpu_uuid(handle - 1, text);
  return SUCCESS;
}

/* The figures are made up, and differ between GPUs: the first has 1 GiB in use and is 10% busy, the next twice that. */
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long bytes[3]) {
  bytes[0] = 80ULL << 30;
  bytes[2] = handle << 30;
  bytes[1] = bytes[0] - bytes[2];
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned percent[2]) {
  percent[0] = percent[1] = 10 * handle;
  return SUCCESS;
}
