/* A stand-in for libcuda that runs kernels on the CPU. Each quoted key is a behaviour: see behaviour.h. */
#include "behaviour.h"
#include "ptx.h"
#pragma GCC visibility push(protected) /* so that a test can hide a symbol that another one calls */

enum { NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, NO_CONTEXT = 201, BAD_PTX = 218, NOT_FOUND = 500 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_HANDLE = 400, NOT_READY = 600, PEER_IS_ON = 704, PEER_IS_OFF = 705 };
static struct { int gpu, instance; } visible[128];
static int count, current = -1;
#define GPU visible[device].gpu
#define IN_CONTEXT ENTER(current); if (current < 0) return NO_CONTEXT

/* As the real one does, it goes by CUDA_VISIBLE_DEVICES and shows one MIG instance at most. */
int cuInit(unsigned flags) {
  ENTER(-1);
  const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
  int code = enter("init", -1);
  const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
  while (number("mps_daemon_waits", -1, 0) && (!pipes || !access(pipes, F_OK))) sleep(60);
  if (text("load_marker", -1)) unlink(text("load_marker", -1));
  if (number("refuses_launch_blocking", -1, 0) && getenv("CUDA_LAUNCH_BLOCKING")) return 999;
  count = 0;
  for (int gpu = 0; !code && gpu < number("gpus", -1, 0); gpu++) {
    int instances = number("mig_instances", gpu, 0);
    for (int instance = number("mig", gpu, instances > 0); instance <= instances; instance++) {
      char uuid[64], index[16];
      format_uuid(uuid, sizeof uuid, gpu, instance), sprintf(index, "%d", gpu);
      if (wanted && !strstr(wanted, uuid) && strcmp(wanted, index)) continue;
      if (instance) count = 0;
      visible[count].gpu = gpu, visible[count++].instance = instance;
      if (instance) return 0;
    }
  }
  return code ? code : count ? 0 : NO_DEVICE;
}
int cuDriverGetVersion(int *version) { ENTER(-1); *version = number("cuda", -1, 0); return 0; }
int cuGetErrorName(int code, const char **name) {
  static const struct { int code; const char *name; } names[] = {
    {2, "CUDA_ERROR_OUT_OF_MEMORY"}, {3, "CUDA_ERROR_NOT_INITIALIZED"}, {34, "CUDA_ERROR_STUB_LIBRARY"},
    {100, "CUDA_ERROR_NO_DEVICE"}, {802, "CUDA_ERROR_SYSTEM_NOT_READY"}, {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"},
    {999, "CUDA_ERROR_UNKNOWN"}, {0}};
  int i = 0;
  while (names[i].name && names[i].code != code) i++;
  return !(*name = names[i].name);
}
int cuDeviceGetCount(int *n) { ENTER(-1); *n = count; return count ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { ENTER(-1); *device = ordinal; return ordinal < count ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *s, int n, int device) { ENTER(GPU); snprintf(s, n, "%s", text("model", GPU)); return 0; }
int cuDeviceGetPCIBusId(char *s, int n, int device) { ENTER(GPU); snprintf(s, n, "0000:%02X:00.0", bus_of(GPU)); return 0; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
  ENTER(GPU);
  memcpy(uuid, "\xc0\xff\xee\x00\x1d\x2e\x4f\x30\x9a\x4b\0\0\0\0\0", 16);
  uuid[12] = visible[device].instance, uuid[15] = GPU + 1;
  return 0;
}
int cuDeviceGetUuid(unsigned char *uuid, int device) { int code = cuDeviceGetUuid_v2(uuid, device); uuid[12] = 0; return code; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER(GPU);
  int sm = number("sm", GPU, 75);
  *value = attribute == 75 ? sm / 10 : attribute == 76 ? sm % 10 : attribute == 20 ? number("compute_mode", GPU, 0)
         : attribute == 90 ? number("preemption", GPU, sm >= 70 || sm == 60)
         : attribute == 16 ? number("sms", GPU, 2) : attribute == 18 ? number("integrated", GPU, 0)
         : attribute == 36 ? 5000000 : attribute == 37 ? 256 : 0; /* the memory's kHz and bits, for 320 GB/s */
  return 0;
}

/* A GPU's memory is tiny, and its clock counts the seconds that its work would take at its made-up speeds.
   An address is the GPU's number plus 1, times 2^40, plus an offset. */
static struct { char *memory; u64 used, last, peers; double clock; int error, stalled; } gpus[128];
#define HERE gpus[current]
#define ADDRESS(gpu, offset) ((u64)(gpu) + 1 << 40 | (offset))
static u64 capacity(void) { return number("memory_kib", current, 1024) << 10; }
/* The processes of compute instances that share their memory each add a line to the file "shared_memory". */
static u64 used_by_all(long change) {
  FILE *file = text("shared_memory", current) ? fopen(text("shared_memory", current), "a+") : NULL;
  if (!file) return HERE.used;
  long sum = 0;
  fprintf(file, "%ld\n", change), rewind(file);
  while (fscanf(file, "%ld", &change) == 1) sum += change;
  return fclose(file), sum;
}

int cuDevicePrimaryCtxRetain(long *context, int device) { ENTER(GPU); *context = GPU + 1; return 0; }
int cuDevicePrimaryCtxRelease(int device) { ENTER(GPU); current = -1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return cuDevicePrimaryCtxRelease(device); }
int cuCtxSetCurrent(long context) { ENTER(context - 1); current = context - 1; return 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; return HERE.error; }

int cuMemGetInfo_v2(size_t *left, size_t *total) {
  IN_CONTEXT;
  *left = capacity() - used_by_all(0), *total = capacity() + (number("taken_kib", current, 0) << 10);
  return 0;
}
int cuMemAlloc_v2(u64 *address, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > number("largest_kib", current, 1 << 30) << 10) return OUT_OF_MEMORY;
  if (used_by_all(0) + size + (number("unusable_kib", current, 0) << 10) > capacity()) return OUT_OF_MEMORY;
  if (!HERE.memory) HERE.memory = calloc(1, capacity() + 256);
  *address = ADDRESS(current, HERE.last = HERE.used);
  HERE.used += (size + 255) / 256 * 256, used_by_all((size + 255) / 256 * 256);
  return 0;
}
int cuMemFree_v2(u64 address) { IN_CONTEXT; if (address == ADDRESS(current, HERE.last)) used_by_all(HERE.last - HERE.used), HERE.used = HERE.last; return 0; }
int cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
  IN_CONTEXT;
  u64 cpus[16] = {0};
  sched_getaffinity(0, sizeof cpus, cpus);
  if (number("only_on_cpu", current, -1) >= 0 && cpus[0] != 1ull << number("only_on_cpu", current, -1)) return INVALID_VALUE;
  *memory = calloc(1, size);
  return 0;
}
int cuMemFreeHost(void *memory) { IN_CONTEXT; free(memory); return 0; }

/* These three also serve the stand-in for NCCL. */
char *standin_memory(int gpu, u64 address, size_t size) {
  u64 offset = address - ADDRESS(gpu, 0);
  return offset < gpus[gpu].used && offset + size <= gpus[gpu].used ? gpus[gpu].memory + offset : NULL;
}
int standin_gpu(int device) { return GPU; }
void standin_spend(int gpu, double seconds, int for_ever) { gpus[gpu].clock += seconds, gpus[gpu].stalled = for_ever; }

static int copy(void *to, const void *from, size_t size, const char *speed, long otherwise) {
  if (!to || !from) return INVALID_VALUE;
  memcpy(to, from, size);
  HERE.clock += size / 1e9 / number(speed, current, otherwise);
  return HERE.error;
}
int cuMemcpyHtoD_v2(u64 to, void *from, size_t size) { IN_CONTEXT; return copy(standin_memory(current, to, size), from, size, "host_gbs", 25); }
int cuMemcpyDtoH_v2(char *to, u64 from, size_t size) {
  IN_CONTEXT;
  int code = copy(to, standin_memory(current, from, size), size, "host_gbs", 25);
  to[size - 1] ^= number("wrong_result", current, 0);
  return code;
}
int cuMemcpyHtoDAsync_v2(u64 to, void *from, size_t size, void *stream) {
  IN_CONTEXT;
  return number("lost_upload", current, 0) ? 0 : copy(standin_memory(current, to, size), from, size, "host_gbs", 25);
}
int cuMemcpyDtoHAsync_v2(char *to, u64 from, size_t size, void *stream) {
  IN_CONTEXT;
  int code = copy(to, standin_memory(current, from, size), size, "host_gbs", 25);
  to[size / 2] ^= number("corrupt_download", current, 0);
  return code;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) { ENTER(GPU); *can = number("peer_access", GPU, 1); return 0; }
int cuDeviceGetP2PAttribute(int *value, int attribute, int device, int peer) {
  ENTER(GPU);
  *value = attribute == 3 && number("nvlink", GPU, 1);
  return 0;
}
int cuCtxEnablePeerAccess(long peer, unsigned flags) { IN_CONTEXT; return HERE.peers >> peer & 1 ? PEER_IS_ON : (HERE.peers |= 1ull << peer, 0); }
int cuCtxDisablePeerAccess(long peer) { IN_CONTEXT; return HERE.peers >> peer & 1 ? (HERE.peers ^= 1ull << peer, 0) : PEER_IS_OFF; }
/* The real one would go through the host without peer access. This one refuses, so that a test notices. */
int cuMemcpyPeerAsync(u64 to, long receiver, u64 from, long sender, size_t size, void *stream) {
  IN_CONTEXT;
  if (sender != current + 1 || !(HERE.peers >> receiver & 1)) return PEER_IS_OFF;
  char *target = standin_memory(receiver - 1, to, size);
  int slow = number("slow_link_to", current, -1) == receiver - 1;
  int code = copy(target, standin_memory(current, from, size), size, slow ? "slow_link_gbs" : "peer_gbs", slow ? 100 : 200);
  if (!code) target[size - 1] ^= number("corrupt_peer_copy", receiver - 1, 0);
  return code;
}

/* As with the real ones, an event belongs to its context, and its time is known only once it has been waited for. */
struct event { int gpu, known; double time; };
int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; *event = calloc(1, sizeof **event), (*event)->gpu = current; return 0; }
int cuEventRecord(struct event *event, void *stream) {
  IN_CONTEXT;
  event->time = HERE.clock, event->known = 0;
  return event->gpu == current ? 0 : INVALID_HANDLE;
}
int cuEventSynchronize(struct event *event) { ENTER(event->gpu); event->known = 1; return gpus[event->gpu].error; }
int cuEventQuery(struct event *event) { ENTER(event->gpu); return gpus[event->gpu].stalled ? NOT_READY : cuEventSynchronize(event); }
int cuEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
  IN_CONTEXT;
  *milliseconds = 1000 * (end->time - start->time);
  return end->known ? 0 : NOT_READY;
}

int cuModuleLoadData(char **module, const char *ptx) {
  IN_CONTEXT;
  const char *target = strstr(ptx, "\n.target sm_");
  *module = strdup(ptx);
  return strstr(ptx, ".version") && target && atoi(target + 12) <= number("sm", current, 75) ? 0 : BAD_PTX;
}
int cuModuleGetFunction(struct kernel **function, char *module, const char *name) {
  IN_CONTEXT;
  char entry[128];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  if (!strstr(module, entry)) return NOT_FOUND;
  return (*function = decode(strstr(module, entry))) ? 0 : BAD_PTX;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *function, int threads, size_t shared) { IN_CONTEXT; *blocks = 1; return 0; }

/* Planted faults of the memory, each at an offset: a byte whose lowest bit is "stuck_bit" at 1, or "fading_bit" once
   the GPU has been loaded, and a 16-byte "shared_cell" that is the same as the one 256 KiB before it.
   With "wrong_while_computing", every cell that an arithmetic kernel reads arrives changed. */
static u64 stuck_byte, fading_byte, shared_cell;
static int was_loaded, wrong_while_computing;
static char *reach(u64 address, size_t size) { return standin_memory(current, address / 16 * 16 == shared_cell ? address - (256 << 10) : address, size); }
static void after_read(u64 address, char *data, size_t size) {
  if (stuck_byte - address < size) data[stuck_byte - address] |= 1;
  if (fading_byte - address < size && was_loaded) data[fading_byte - address] ^= 1;
  if (wrong_while_computing && size == 16 && (work.fp32_operations || work.tensor_operations)) *data ^= 1;
}
static u64 planted(const char *key) { return text(key, current) ? ADDRESS(current, number(key, current, 0)) : 0; }

/* One bit of each product's first or second factor is always 0 or 1: "stuck_operand" is FACTOR BIT VALUE.
   A test that runs many of them in one process sets the variable instead. */
static void plant_stuck_operand(int is_bad_sm) {
  unsigned which = 0, bit, value;
  memset(stuck_at_0, 0, sizeof stuck_at_0), memset(stuck_at_1, 0, sizeof stuck_at_1);
  const char *order = getenv("STANDIN_STUCK_OPERAND") ?: text("stuck_operand", current);
  if (is_bad_sm && sscanf(order, "%u %u %u", &which, &bit, &value) == 3) (value ? stuck_at_1 : stuck_at_0)[which] = 1u << bit;
}

/* The first arithmetic creates the file "load_marker", which cuInit removes, and adds "load_message" to "kernel_log". */
static void note_the_load(void) {
  if (was_loaded++) return;
  if (text("load_marker", -1)) fclose(fopen(text("load_marker", -1), "w"));
  FILE *log = text("kernel_log", current) ? fopen(text("kernel_log", current), "a") : NULL;
  if (log) fprintf(log, "4,900,%ld,-;%s\n", 900000000 + ftell(log), text("load_message", current)), fclose(log);
}

/* As with the real one, a kernel's error shows only in later calls. SMs have the numbers 0, 3, 6 and so on. */
int cuLaunchKernel(struct kernel *function, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, void **parameters, void **extra) {
  IN_CONTEXT;
  if (!blocks || !threads || threads % LANES || by * bz * ty * tz != 1) return INVALID_VALUE;
  if (number("skip_launch", current, 0)) return 0;
  stuck_byte = planted("stuck_bit"), fading_byte = planted("fading_bit"), shared_cell = planted("shared_cell");
  wrong_while_computing = number("wrong_while_computing", current, 0);
  long sms = number("working_sms", current, number("sms", current, 2));
  long bad_fp32 = number("bad_fp32_sm", current, -1), bad_tensor = number("bad_tensor_sm", current, -1);
  memset(&work, 0, sizeof work);
  bind_parameters(function, parameters);
  for (unsigned block = 0; block < blocks && !HERE.error; block++) {
    long sm = block % sms * 3;
    fp32_error = sm == bad_fp32, tensor_error = sm == bad_tensor;
    plant_stuck_operand(sm == number("stuck_operand_sm", current, -1));
    HERE.error = run_block(function, block, blocks, threads, sm);
  }
  double computing = work.fp32_operations / 1e6 / number("fp32_mflops", current, 60)
                   + work.tensor_operations / 1e6 / number("tensor_mflops", current, 1000);
  HERE.clock += computing ?: work.bytes / 1e9 / number("memory_gbs", current, 280);
  if (computing) note_the_load(), HERE.error = HERE.error ?: enter("under_load", current);
  return 0;
}
