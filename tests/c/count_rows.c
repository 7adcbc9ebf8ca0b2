// As count.c, but it counts the rows that the second layer's keys get, so also those of images.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-cpu.h"
#include "next.h"

static void count(int64_t rows) {
    int file = open(getenv("COUNT_FILE"), O_WRONLY | O_CLOEXEC);
    if (file < 0 || ftruncate(file, lseek(file, 0, SEEK_END) + rows) != 0) abort();
    close(file);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    for (int i = 0; i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        const struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i);
        if (node->view_src && strcmp(node->view_src->name, "cache_k_l1") == 0 &&
            strcmp(NEXT(ggml_op_name)(node->op), "SET_ROWS") == 0) {
            count(node->src[1]->ne[0]);
        }
    }
    return NEXT(ggml_graph_compute)(graph, plan);
}
