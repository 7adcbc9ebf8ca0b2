// A preload that lists the server's calls on files below WATCHED_DIR, and delays some.
//
// Each is a line "THREAD KIND PATH" in CALL_LOG. While DELAY_FILE says "KIND MILLISECONDS ENDING",
// calls of that kind take that much longer, if their path has that ending or it is "*".
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// In milliseconds.
static int delay_of(const char *kind, const char *path) {
    char slow[16], ending[NAME_MAX + 1];
    int milliseconds;
    FILE *file = fopen(getenv("DELAY_FILE"), "re");
    if (!file) return 0;
    int fields = fscanf(file, "%15s %d %255s", slow, &milliseconds, ending);
    fclose(file);
    if (fields != 3 || strcmp(slow, kind) != 0) return 0;
    const char *found = strstr(path, ending);
    return ending[0] == '*' || (found && !found[strlen(ending)]) ? milliseconds : 0;
}

static void on_path(const char *kind, const char *path) {
    const char *dir = getenv("WATCHED_DIR");
    if (strcmp(program_invocation_short_name, "llama-server") != 0) return;
    if (!path || strncmp(path, dir, strlen(dir)) != 0) return;
    char thread[16];
    prctl(PR_GET_NAME, thread);
    FILE *log = fopen(getenv("CALL_LOG"), "ae");
    fprintf(log, "%s %s %s\n", thread, kind, path);
    fclose(log);
    for (int waited = 0; waited < delay_of(kind, path); waited += 10) usleep(10000);
}

static void on_file(const char *kind, int file) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0) on_path(kind, path);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    on_path("open", path);
    return REAL(open64)(path, flags, mode);
}

int statx(int dir, const char *path, int flags, unsigned mask, struct statx *to) {
    // Rust asks with a null path whether the call exists, although the header forbids that.
    const char *volatile name = path;
    if (name && name[0] == '/') on_path("open", name);
    else on_file("open", dir);
    return REAL(statx)(dir, path, flags, mask, to);
}

#define WATCH(result, name, parameters, arguments, report) \
    result name parameters {                               \
        report;                                            \
        return REAL(name) arguments;                       \
    }

WATCH(DIR *, opendir, (const char *path), (path), on_path("open", path))
WATCH(ssize_t, read, (int file, void *to, size_t size), (file, to, size), on_file("read", file))
WATCH(ssize_t, pread64, (int file, void *to, size_t size, off64_t at), (file, to, size, at),
      on_file("read", file))
WATCH(ssize_t, write, (int file, const void *from, size_t size), (file, from, size),
      on_file("write", file))
WATCH(ssize_t, pwrite64, (int file, const void *from, size_t size, off64_t at),
      (file, from, size, at), on_file("write", file))
WATCH(int, futimens, (int file, const struct timespec times[2]), (file, times),
      on_file("write", file))
WATCH(int, rename, (const char *from, const char *to), (from, to), on_path("write", to))
WATCH(int, unlink, (const char *path), (path), on_path("write", path))
WATCH(int, flock, (int file, int operation), (file, operation), on_file("other", file))
WATCH(int, close, (int file), (file), on_file("other", file))
