// A preload under which kvkeep moves keys without turning them: the control for shifted reuse.
//
// Between computations, RoPE's nodes show next to no turn. They are computed with their true angles,
// but for the one token with which kvkeep checks its turn.
#define _GNU_SOURCE
#include "ggml-backend.h"
#include "next.h"

enum { FREQUENCY_SCALE = 6, TRIAL_POSITION = 4099 };

static bool is_rope(const struct ggml_tensor *node) {
    return strcmp(NEXT(ggml_op_name)(node->op), "ROPE") == 0;
}

static void scale_angles(struct ggml_cgraph *graph, float factor) {
    for (int i = 0, count = NEXT(ggml_graph_n_nodes)(graph); i < count; i++) {
        struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i);
        if (!is_rope(node)) continue;
        float scale;
        memcpy(&scale, &node->op_params[FREQUENCY_SCALE], sizeof scale);
        scale *= factor;
        memcpy(&node->op_params[FREQUENCY_SCALE], &scale, sizeof scale);
    }
}

static bool is_trial(struct ggml_cgraph *graph) {
    static bool is_over;
    for (int i = 0; !is_over && i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        const struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i), *positions = node->src[1];
        if (!is_rope(node)) continue;
        return is_over = positions->ne[0] == 1 && *(int32_t *)positions->data == TRIAL_POSITION;
    }
    return false;
}

bool ggml_backend_sched_alloc_graph(ggml_backend_sched_t sched, struct ggml_cgraph *graph) {
    scale_angles(graph, 0x1p-40f);
    return NEXT(ggml_backend_sched_alloc_graph)(sched, graph);
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph *graph) {
    float factor = is_trial(graph) ? 1 : 0x1p40f;
    scale_angles(graph, factor);
    enum ggml_status status = NEXT(ggml_backend_sched_graph_compute_async)(sched, graph);
    scale_angles(graph, 1 / factor);
    return status;
}
