/* A stand-in for libnccl, over the stand-in for libcuda. Each quoted key is a behaviour: see behaviour.h.
   Here "key.0" holds for the GPUs' own links, and "key.1" for the way through the RDMA adapters. */
#include <dlfcn.h>
#include "behaviour.h"

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, FLOAT32 = 7, SUM = 0 };
static struct rank { int gpu; float *sent, *received; size_t count; } ranks[32];
static int size, queued, in_group;
static char *(*memory)(int gpu, u64 address, size_t size);
static int (*gpu_of)(int device);
static void (*spend)(int gpu, double seconds, int for_ever);

static int is(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }
#define WAY (is("NCCL_P2P_DISABLE", "1") && is("NCCL_SHM_DISABLE", "1") && is("NCCL_NVLS_ENABLE", "0") && is("NCCL_NET", "IB"))

int ncclGetVersion(int *version) { ENTER(WAY); *version = 22105; return 0; }
const char *ncclGetErrorString(int code) { return code == SYSTEM_ERROR ? "unhandled system error" : "an error"; }
const char *ncclGetLastError(void *communicator) { return text("last_error", WAY) ?: ""; }

int ncclCommInitAll(struct rank **communicators, int count, const int *devices) {
  ENTER(WAY);
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!cuda || devices) return INVALID_USAGE;
  memory = dlsym(cuda, "standin_memory"), gpu_of = dlsym(cuda, "standin_gpu"), spend = dlsym(cuda, "standin_spend");
  for (size = 0; size < count; size++) ranks[size].gpu = gpu_of(size), communicators[size] = &ranks[size];
  return 0;
}
int ncclCommDestroy(struct rank *rank) { ENTER(WAY); return 0; }
int ncclCommGetAsyncError(struct rank *rank, int *code) { ENTER(WAY); *code = number("async_error", WAY, 0); return 0; }
int ncclGroupStart(void) { ENTER(WAY); in_group = 1, queued = 0; return 0; }

int ncclAllReduce(u64 sent, u64 received, size_t count, int type, int operation, struct rank *rank, void *stream) {
  ENTER(WAY);
  if (!in_group) return INVALID_USAGE; /* the real one would wait for the other ranks for ever */
  rank->sent = (float *)memory(rank->gpu, sent, 4 * count), rank->received = (float *)memory(rank->gpu, received, 4 * count);
  rank->count = count, queued++;
  return rank->sent && rank->received && type == FLOAT32 && operation == SUM && count == ranks->count ? 0 : INVALID_ARGUMENT;
}

int ncclGroupEnd(void) {
  ENTER(WAY);
  if (in_group = 0, queued != size) return INVALID_USAGE;
  int heard = size - number("lost_ranks", WAY, 0);
  for (size_t i = 0; i < ranks->count; i++) {
    float sum = 0; /* as in a ring, the order depends on the place */
    for (int r = 0; r < heard; r++) sum += ranks[(r + i) % heard].sent[i];
    for (int r = 0; r < size; r++) ranks[r].received[i] = sum;
  }
  double seconds = 4.0 * ranks->count * 2 * (size - 1) / size / 1e9 / number("bus_gbs", WAY, 150);
  for (int r = 0; r < size; r++) spend(ranks[r].gpu, seconds, number("stalls", WAY, 0) || number("async_error", WAY, 0));
  return 0;
}
