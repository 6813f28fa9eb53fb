/* A stand-in for libnvidia-ml. Each quoted key is a behaviour: see behaviour.h. */
#include "behaviour.h"

enum { INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15 };
typedef unsigned long Handle; /* 1 + the GPU's index, plus 256 for each MIG instance */
#define GPU ((int)(h & 255) - 1)
#define IS(key, otherwise) number(key, GPU, otherwise)
#define SM IS("sm", 75)
#define QUERY(name, type, value) int nvmlDevice##name(Handle h, type *out) { ENTER(GPU); *out = (value); return 0; }

int nvmlInitWithFlags(unsigned flags) { ENTER(-1); return enter("init", -1); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { ENTER(-1); return 0; }
const char *nvmlErrorString(int code) { return code == 9 ? "Driver Not Loaded" : "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *s, unsigned n) { ENTER(-1); snprintf(s, n, "%s", text("version", -1)); return 0; }
int nvmlSystemGetCudaDriverVersion(int *v) { ENTER(-1); *v = number("cuda", -1, 0); return 0; }
int nvmlSystemGetConfComputeState(unsigned *state) { ENTER(-1); state[1] = number("confidential", -1, 0); return 0; }
int nvmlSystemGetConfComputeGpusReadyState(unsigned *ready) { ENTER(-1); *ready = number("ready", -1, 1); return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { ENTER(-1); *n = number("gpus", -1, 0); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *h) {
  ENTER(index);
  *h = index + 1;
  return index >= number("gpus", -1, 0) ? INVALID : number("lost", index, 0) ? LOST : 0;
}
int nvmlDeviceGetName(Handle h, char *s, unsigned n) {
  ENTER(GPU);
  const char *garbage = IS("garbled_name", 0) ? "\xf8\x95" : "";
  snprintf(s, n, "%s%s", garbage, text("model", GPU));
  return 0;
}
int nvmlDeviceGetUUID(Handle h, char *s, unsigned n) { ENTER(GPU); format_uuid(s, n, GPU, h >> 8); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *h) {
  char known[96];
  for (*h = 1; *h <= number("gpus", -1, 0); ++*h)
    if (format_uuid(known, sizeof known, *h - 1, 0), !strcmp(known, uuid)) return 0;
  return NOT_FOUND;
}

struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; };
int nvmlDeviceGetPciInfo_v3(Handle h, struct pci *pci) {
  ENTER(GPU);
  *pci = (struct pci){.bus = bus_of(GPU), .id = IS("device_id", 0) << 16 | 0x10de};
  snprintf(pci->address, sizeof pci->address, "00000000:%02X:00.0", pci->bus);
  return 0;
}
int nvmlDeviceGetCudaComputeCapability(Handle h, int *major, int *minor) {
  ENTER(GPU);
  *major = SM / 10, *minor = SM % 10;
  return 0;
}
struct memory { unsigned version; u64 total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(Handle h, struct memory *m) { ENTER(GPU); m->used = IS("used_mib", 0) << 20; return 0; }
int nvmlDeviceGetMemoryInfo(Handle h, u64 *m) { /* total, free, used */
  ENTER(GPU);
  m[0] = IS("memory_mib", 16384) << 20, m[2] = (IS("used_mib", 0) + IS("reserved_mib", 0)) << 20;
  return 0;
}
int nvmlDeviceGetNumaNodeId(Handle h, int *id) { ENTER(GPU); return (*id = IS("numa_node", -1)) < 0 ? UNSUPPORTED : 0; }
QUERY(GetPerformanceState, unsigned, IS("performance_state", 0))
QUERY(GetCurrPcieLinkWidth, unsigned, IS("pcie_width", 16))
QUERY(GetMaxPcieLinkWidth, unsigned, 16)
QUERY(GetCurrPcieLinkGeneration, unsigned, IS("pcie_generation", 4))
QUERY(GetMaxPcieLinkGeneration, unsigned, IS("pcie_max_generation", 4))
QUERY(GetPcieReplayCounter, unsigned, IS("pcie_replays", 0))
QUERY(GetEnforcedPowerLimit, unsigned, 1000 * IS("power_limit", 300))
QUERY(GetPowerManagementLimit, unsigned, 1000 * IS("requested_power_limit", IS("power_limit", 300)))
QUERY(GetPowerManagementDefaultLimit, unsigned, 300000)
QUERY(GetUtilizationRates, unsigned, IS("utilization", 0))
int nvmlDeviceGetSerial(Handle h, char *s, unsigned n) { ENTER(GPU); snprintf(s, n, "165000000%04d", GPU); return 0; }
int nvmlDeviceGetVbiosVersion(Handle h, char *s, unsigned n) { ENTER(GPU); snprintf(s, n, "90.04.B4.00.%02ld", IS("vbios", 4)); return 0; }
int nvmlDeviceGetClockInfo(Handle h, int clock, unsigned *mhz) { ENTER(GPU); *mhz = IS("sm_clock", 1410); return 0; }
int nvmlDeviceGetMaxClockInfo(Handle h, int clock, unsigned *mhz) { ENTER(GPU); *mhz = 1410; return 0; }
QUERY(GetPowerUsage, unsigned, 1000 * IS("watts", 60))
int nvmlDeviceGetTemperatureThreshold(Handle h, int which, unsigned *c) {
  ENTER(GPU);
  *c = which == 1 ? IS("slowdown_temperature", 93) : IS("max_operating_temperature", 85);
  return 0;
}
QUERY(GetMinorNumber, unsigned, GPU)
QUERY(GetVirtualizationMode, unsigned, IS("virtualization", 0))
QUERY(GetPersistenceMode, unsigned, IS("persistence", 1))
QUERY(GetComputeMode, unsigned, IS("compute_mode", 0))
QUERY(GetCurrentClocksThrottleReasons, u64, IS("clock_events", 1))
QUERY(GetCurrentClocksEventReasons, u64, IS("clock_events", 1))
QUERY(GetRetiredPagesPendingStatus, unsigned, IS("retirement_pending", 0))
QUERY(GetMaxMigDeviceCount, unsigned, SM < 80 ? 0 : 7)
int nvmlDeviceGetTemperature(Handle h, int sensor, unsigned *c) { ENTER(GPU); *c = IS("temperature", 35); return 0; }
int nvmlDeviceValidateInforom(Handle h) { ENTER(GPU); return 0; }

struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };
int nvmlSystemGetProcessName(unsigned pid, char *s, unsigned n) { ENTER(-1); snprintf(s, n, "/opt/env/job%u --token x", pid); return 0; }
/* Some 535 drivers have longer entries. Graphics processes have ids from 8000. */
static int list_processes(unsigned first, unsigned running, unsigned *n, char *list) {
  size_t size = number("process_entry_size", -1, sizeof(struct process));
  unsigned room = *n;
  if ((*n = running) > room) return TOO_SMALL;
  for (unsigned i = 0; i < running; i++) *(struct process *)memset(list + i * size, 0, size) = (struct process){first + i, 1 << 30};
  return 0;
}
/* With MIG, the processes run on the first instance. */
#define PROCESSES(name, key, first) \
  int nvmlDevice##name(Handle h, unsigned *n, void *list) { ENTER(GPU); return list_processes(first, h >> 8 > 1 ? 0 : IS(key, 0), n, list); }
PROCESSES(GetComputeRunningProcesses_v2, "processes", 7000)
PROCESSES(GetComputeRunningProcesses_v3, "processes", 7000)
PROCESSES(GetGraphicsRunningProcesses_v2, "graphics_processes", 8000)

int nvmlDeviceGetMigMode(Handle h, unsigned *now, unsigned *pending) {
  ENTER(GPU);
  *now = IS("mig", IS("mig_instances", 0) > 0), *pending = IS("mig_pending", *now);
  return SM < 80 ? UNSUPPORTED : 0;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *instance) {
  ENTER(GPU);
  *instance = h + 256 * (index + 1);
  return index < IS("mig_instances", 0) ? 0 : NOT_FOUND;
}
/* So many MIG instances in a row are the "compute_instances" of one GPU instance. */
QUERY(GetGpuInstanceId, unsigned, ((h >> 8) - 1) / IS("compute_instances", 1))
int nvmlDeviceGetTotalEccErrors(Handle h, int uncorrected, int lifetime, u64 *n) {
  ENTER(GPU);
  *n = !uncorrected ? IS("ecc_corrected", 0) : lifetime ? IS("ecc_lifetime", 0) : IS("ecc_errors", 0);
  return 0;
}
struct sram { unsigned version; u64 counters[11]; unsigned exceeded; };
int nvmlDeviceGetSramEccErrorStatus(Handle h, struct sram *s) { ENTER(GPU); s->exceeded = IS("sram_exceeded", 0); return 0; }
int nvmlDeviceGetRemappedRows(Handle h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  ENTER(GPU);
  *corrected = IS("remapped_rows_corrected", 0), *uncorrected = IS("remapped_rows", 0), *pending = IS("remap_pending", 0), *failed = IS("remap_failed", 0);
  return SM < 80 || IS("mig_instances", 0) ? UNSUPPORTED : 0;
}
int nvmlDeviceGetRowRemapperHistogram(Handle h, unsigned *banks) { ENTER(GPU); banks[4] = IS("full_banks", 0); return 0; }
int nvmlDeviceGetRetiredPages(Handle h, int double_bit, unsigned *n, u64 *pages) {
  ENTER(GPU);
  unsigned room = *n;
  *n = (IS("retired_pages", 0) + double_bit) / 2;
  return SM >= 80 ? UNSUPPORTED : *n > room ? TOO_SMALL : 0;
}
struct field { unsigned id, scope; u64 timestamp, latency; int type, code; u64 value; };
/* The errors are on link 1. Fields 161 to 163 are Ampere's and Hopper's, and those from 201 on Blackwell's. */
static u64 link_errors(Handle h, unsigned link, int recoveries) {
  return link != 1 ? 0 : recoveries ? IS("nvlink_recoveries", 0) : IS("nvlink_errors", 0);
}
int nvmlDeviceGetFieldValues(Handle h, int n, struct field *fields) {
  ENTER(GPU);
  for (struct field *f = fields; f < fields + n; f++) {
    int of_a_link = SM >= 100 ? f->id >= 201 && f->id <= 222 : SM >= 80 && f->id >= 161 && f->id <= 163;
    if (of_a_link) f->type = 3, f->code = IS("nvlink_field_code", 0), f->value = link_errors(h, f->scope, f->id == 162 || f->id == 215);
    else f->type = 1, f->code = f->id == 230 ? 0 : UNSUPPORTED, f->value = IS("recovery_action", 0);
  }
  return 0;
}
int nvmlDeviceGetNvLinkErrorCounter(Handle h, unsigned link, int counter, u64 *n) {
  ENTER(GPU);
  *n = link_errors(h, link, counter == 1);
  return SM >= 80 ? UNSUPPORTED : 0;
}
int nvmlDeviceGetNvLinkState(Handle h, unsigned link, unsigned *up) {
  ENTER(GPU);
  *up = link >= IS("nvlinks_down", 0);
  return link < IS("nvlinks", 0) ? 0 : link ? INVALID : UNSUPPORTED;
}
struct fabric { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };
static struct fabric fabric_of(Handle h) {
  struct fabric f = {.status = IS("fabric_status", 0), .state = IS("fabric_state", 0), .clique = IS("fabric_clique", 0)};
  memset(f.cluster, IS("fabric_cluster", 0), sizeof f.cluster); /* every byte of the UUID */
  return f;
}
int nvmlDeviceGetGpuFabricInfo(Handle h, struct fabric *f) {
  ENTER(GPU);
  *f = fabric_of(h);
  return SM < 90 ? UNSUPPORTED : 0;
}
struct fabric_v2 { unsigned version; struct fabric first; unsigned health; };
int nvmlDeviceGetGpuFabricInfoV(Handle h, struct fabric_v2 *f) {
  ENTER(GPU);
  f->first = fabric_of(h);
  f->health = f->first.state == 3 ? IS("fabric_health", 0x1aa) : 0;
  return SM < 90 ? UNSUPPORTED : 0;
}
struct licences { int supported; unsigned count, code, state; char info[128], product[128]; unsigned enabled; };
int nvmlDeviceGetGridLicensableFeatures_v4(Handle h, struct licences *l) {
  ENTER(GPU);
  l->supported = l->count = l->enabled = IS("virtualization", 0) == 2, l->state = IS("licensed", 1);
  strcpy(l->product, "NVIDIA Virtual Compute Server");
  return 0;
}
