// A preload that holds llama-server before a batch of the test's choice. The length of PAUSE_FILE
// counts down by one for each batch, and the server waits while it is 1.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llama.h"

static off_t length(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) abort();
    return status.st_size;
}

// The server calls this once for each batch. kvkeep adds calls of llama_decode, but none of this.
void llama_set_embeddings(struct llama_context *context, bool embeddings) {
    const char *path = getenv("PAUSE_FILE");
    off_t left = length(path);
    if (left > 1 && truncate(path, left - 1) != 0) abort();
    while (length(path) == 1) usleep(2000);
    ((__typeof__(&llama_set_embeddings))dlsym(RTLD_NEXT, __func__))(context, embeddings);
}
