// A preload under which kvkeep takes a sliding window's cells for the paged ones. The input of the
// paged cells holds the window's until just before the graph runs.
#define _GNU_SOURCE
#include "ggml-backend.h"
#include "next.h"

#define SET_INPUT_K_IDXS \
    _ZNK22llama_kv_cache_context16set_input_k_idxsEP11ggml_tensorPK12llama_ubatch

static struct ggml_tensor *paged;
static int64_t true_cells[4096];

// For each graph, llama.cpp sets the paged cells and then the window's.
void SET_INPUT_K_IDXS(void *placement, struct ggml_tensor *cells, void *ubatch) {
    static bool is_window = true;
    ((__typeof__(&SET_INPUT_K_IDXS))next(__func__))(placement, cells, ubatch);
    if ((is_window = !is_window)) {
        memcpy(true_cells, paged->data, paged->nb[1]);
        memcpy(paged->data, cells->data, paged->nb[1]);
    } else {
        paged = cells;
    }
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph *graph) {
    memcpy(paged->data, true_cells, paged->nb[1]);
    return NEXT(ggml_backend_sched_graph_compute_async)(sched, graph);
}
