// A preload that holds up the publishing of blocks for as long as the file STALL_FILE exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int rename(const char *from, const char *to) {
    while (strstr(to, "/blocks/") && access(getenv("STALL_FILE"), F_OK) == 0) usleep(1000);
    return ((__typeof__(&rename))dlsym(RTLD_NEXT, "rename"))(from, to);
}
