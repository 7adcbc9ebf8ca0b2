// A preload under which RoPE turns keys by other angles than its node's parameters say, in batches that
// begin at the position in OTHER_ROPE_FROM or later.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "ggml-cpu.h"
#include "next.h"

enum { FREQUENCY_SCALE = 6 };

static void scale_angles(struct ggml_cgraph *graph, float factor) {
    const char *from = getenv("OTHER_ROPE_FROM");
    for (int i = 0; i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i);
        if (strcmp(NEXT(ggml_op_name)(node->op), "ROPE") != 0) continue;
        if (from && *(const int *)node->src[1]->data < atoi(from)) continue;
        float scale;
        memcpy(&scale, &node->op_params[FREQUENCY_SCALE], sizeof scale);
        scale *= factor;
        memcpy(&node->op_params[FREQUENCY_SCALE], &scale, sizeof scale);
    }
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    scale_angles(graph, 0.5f);
    enum ggml_status status = NEXT(ggml_graph_compute)(graph, plan);
    scale_angles(graph, 2.0f);
    return status;
}
