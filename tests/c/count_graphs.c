// A preload that counts the graphs that llama.cpp builds for micro-batches, whether or not they are
// computed. GRAPHS_FILE gets a byte for each.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggml-backend.h"

bool ggml_backend_sched_alloc_graph(ggml_backend_sched_t sched, struct ggml_cgraph *graph) {
    __typeof__(&ggml_backend_sched_alloc_graph) real = dlsym(RTLD_NEXT, __func__);
    FILE *file = fopen(getenv("GRAPHS_FILE"), "a");
    if (!file || fputc(0, file) == EOF || fclose(file) != 0) abort();
    return real(sched, graph);
}
