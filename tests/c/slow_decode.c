// A preload that adds 40 ms to every graph, however few tokens it has, as a GPU adds a few.
#define _GNU_SOURCE
#include <unistd.h>

#include "ggml-cpu.h"
#include "next.h"

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    usleep(40000);
    return NEXT(ggml_graph_compute)(graph, plan);
}
