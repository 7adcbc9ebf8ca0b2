// A preload that holds a server inside a decode, for as long as HOLD_FILE exists and is no longer
// than COUNT_FILE. It goes behind count.c, so the tokens that are held have been counted.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ggml-cpu.h"
#include "next.h"

static bool is_held(void) {
    struct stat hold, count;
    return stat(getenv("HOLD_FILE"), &hold) == 0 && stat(getenv("COUNT_FILE"), &count) == 0 &&
           hold.st_size <= count.st_size;
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    while (is_held()) usleep(2000);
    return NEXT(ggml_graph_compute)(graph, plan);
}
