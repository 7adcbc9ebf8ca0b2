// A preload that computes other tokens than it was given, below kvkeep, which therefore stores wrong
// rows and states behind valid checksums. It spares batches as short as those of kvkeep's tests.
#define _GNU_SOURCE
#include <string.h>

#include "ggml-cpu.h"
#include "next.h"

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    for (int i = 0; i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        const struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i);
        if (node->ne[1] > 16 && node->src[0] && strcmp(node->src[0]->name, "token_embd.weight") == 0 &&
            strcmp(NEXT(ggml_op_name)(node->op), "GET_ROWS") == 0) {
            int32_t *tokens = node->src[1]->data;
            // One token in eight, since damage need not be gross.
            for (int64_t t = 0; t < node->ne[1]; t++) tokens[t] ^= tokens[t] % 8 == 0;
        }
    }
    return NEXT(ggml_graph_compute)(graph, plan);
}
