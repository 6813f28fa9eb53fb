/* Stand-ins read their behaviour from text that the tests patch into a copy of the compiled file:
   lines of "key=value", where "key.N=value" holds for GPU N alone. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
static char behaviour[4096] = "@behaviour@";

/* The value is valid until the next call. One such as "0 then 2 FILE" is 0 until that file exists, and then 2. */
static const char *text(const char *key, int gpu) {
  static char value[sizeof behaviour];
  char wanted[128];
  snprintf(wanted, sizeof wanted, gpu < 0 ? "\n%s=" : "\n%s.%d=", key, gpu);
  const char *found = strstr(behaviour, wanted);
  if (!found) return gpu < 0 ? NULL : text(key, -1);
  found += strlen(wanted);
  snprintf(value, sizeof value, "%.*s", (int)strcspn(found, "\n"), found);
  char *later = strstr(value, " then "), *file = strrchr(value, ' ');
  if (!later) return value;
  *later = *file = 0;
  return access(file + 1, F_OK) ? value : later + 6;
}

static long number(const char *key, int gpu, long otherwise) {
  const char *value = text(key, gpu);
  return value ? atol(value) : otherwise;
}

/* Every driver call starts here. With the call's own name as the key, it returns that code instead of
   working, or is told to "hang", "freeze" (hang and ignore SIGTERM), "crash" or "exit", or to "sleep MILLISECONDS".
   "trace" names a file that lists the calls made. */
static int enter(const char *call, int gpu) {
  const char *order = text("trace", -1);
  FILE *trace = order ? fopen(order, "a") : NULL;
  if (trace) fprintf(trace, "%s %d\n", call, gpu), fclose(trace);
  if (!(order = text(call, gpu))) return 0;
  if (!strcmp(order, "freeze")) signal(SIGTERM, SIG_IGN);
  while (!strcmp(order, "freeze") || !strcmp(order, "hang")) sleep(60);
  if (!strcmp(order, "crash")) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
  if (!strcmp(order, "exit")) _exit(1);
  if (!strncmp(order, "sleep ", 6)) usleep(1000 * atoi(order + 6));
  return atoi(order);
}
#define ENTER(gpu) for (int code = enter(__func__, gpu); code;) return code

static void format_uuid(char *s, unsigned size, int gpu, int instance) {
  snprintf(s, size, "%s-c0ffee00-1d2e-4f30-9a4b-%06x%06x", instance ? "MIG" : "GPU", instance, gpu + 1);
}
static unsigned bus_of(int gpu) { return 0x1a + 0x0e * gpu; }
