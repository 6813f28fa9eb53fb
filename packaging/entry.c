/* The entry point of the image and the bundle, installed as bin/gpuvalidate and bin/nvidia-validator.
 *
 * It is linked statically, because the LD_LIBRARY_PATH that we are asked to judge may crash any dynamic program.
 * Each LD_X becomes GPUVALIDATE_SAVED_LD_X, and each PYTHONX likewise. So the bundled Python starts with none of the
 * caller's settings, and can still judge them.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define SAVED "GPUVALIDATE_SAVED_"
#define UNDECIDED 3

static void die(const char *what, const char *path, const char *hint) {
    fprintf(stderr, "gpuvalidate: cannot %s %s: %s%s\n", what, path, strerror(errno), hint);
    exit(UNDECIDED);
}

static void *checked(void *memory) {
    if (!memory) die("allocate", "memory", "");
    return memory;
}

static char *join(const char *left, const char *right) {
    return strcat(strcpy(checked(malloc(strlen(left) + strlen(right) + 1)), left), right);
}

static int starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

/* The folder above bin/, wherever it was unpacked and through whatever link we were started. */
static char *bundle_root(void) {
    const char *started_as = (const char *)getauxval(AT_EXECFN);
    char *root = realpath(started_as, NULL);
    if (!root) die("resolve", started_as, "");
    for (int level = 0; level < 2; level++) {
        char *slash = strrchr(root, '/');
        if (slash) *slash = '\0';
    }
    return root;
}

static int steers_python(const char *entry) { return starts_with(entry, "LD_") || starts_with(entry, "PYTHON"); }

static void isolate_environment(void) {
    char **given = environ;
    environ = NULL;
    for (char **entry = given; *entry; entry++)
        if (!steers_python(*entry) && strchr(*entry, '=')) putenv(*entry);
    /* Last, so that a live value replaces one that an outer run saved. */
    for (char **entry = given; *entry; entry++)
        if (steers_python(*entry) && strchr(*entry, '=')) putenv(join(SAVED, *entry));
    putenv(SAVED "=1"); /* the PYTHON variables below are ours, not the caller's */
    /* Python's flags do not reach the interpreters that it starts, such as xdist workers. These do. */
    putenv("PYTHONNOUSERSITE=1");
    putenv("PYTHONSAFEPATH=1");
    putenv("PYTHONDONTWRITEBYTECODE=1");
    putenv("PYTHONUTF8=1");
}

int main(int argc, char **argv) {
    if (argc < 1) return UNDECIDED;
    const char *root = bundle_root();
    const char *name = strcmp(basename(argv[0]), "nvidia-validator") == 0 ? "nvidia-validator" : "gpuvalidate";
    char *start[] = {join(root, "/python/bin/python3"), "-I", "-B", "-Xutf8", join(join(root, "/libexec/"), name)};

    char **command = checked(malloc(sizeof start + argc * sizeof *argv));
    memcpy(command, start, sizeof start);
    memcpy(command + sizeof start / sizeof *start, argv + 1, argc * sizeof *argv); /* with the closing NULL */

    isolate_environment();
    execv(command[0], command);

    /* The kernel reports a missing dynamic loader as if the program itself were missing. */
    int error = errno, no_loader = error == ENOENT && access(command[0], F_OK) == 0;
    errno = error;
    die("run", command[0], no_loader ? " (this root has no glibc loader; glibc 2.17 or later is needed)" : "");
}
