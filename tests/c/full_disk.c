// A preload under which the disk is full whenever a block is to be published.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

int rename(const char *from, const char *to) {
    if (strstr(to, "/blocks/")) return errno = ENOSPC, -1;
    return ((__typeof__(&rename))dlsym(RTLD_NEXT, "rename"))(from, to);
}
