// A preload that notes how far attention runs, below kvkeep and on any back end. For each graph
// that is computed, ATTENDED_FILE gets a line with its tokens and the cells that they attend over.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "next.h"

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph *graph) {
    long size = 0, tokens = 0, cells = 0;
    for (int i = 0; i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        const struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i), *keys = node->view_src;
        // A sliding window's layers have fewer cells than the others.
        if (!keys || strncmp(keys->name, "cache_k_l", 9) != 0 || keys->ne[1] < size) continue;
        size = keys->ne[1];
        const char *operation = NEXT(ggml_op_name)(node->op);
        if (strcmp(operation, "SET_ROWS") == 0) tokens = node->src[1]->ne[0];
        if (strcmp(operation, "VIEW") == 0 && node->src[0] == keys) cells = node->ne[2];
    }
    if (tokens > 0) {
        FILE *file = fopen(getenv("ATTENDED_FILE"), "a");
        if (!file || fprintf(file, "%ld %ld\n", tokens, cells) < 0 || fclose(file) != 0) abort();
    }
    return NEXT(ggml_backend_sched_graph_compute_async)(sched, graph);
}
