/* A stand-in for nvidia-smi: it exits 12 without NVML, 6 without a GPU, and otherwise with NVML's own code. */
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  int (*init)(void) = library ? dlsym(library, "nvmlInit_v2") : NULL;
  int code = init ? init() : 12;
  int (*count)(unsigned *) = code ? NULL : dlsym(library, "nvmlDeviceGetCount_v2");
  unsigned gpus = 1;
  if (count && !count(&gpus) && !gpus) {
    puts("No devices were found");
    return 6;
  }
  printf(code ? "NVIDIA-SMI has failed with code %d\n" : "NVIDIA-SMI\n", code);
  return code;
}
