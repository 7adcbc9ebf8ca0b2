// A preload that skips all arithmetic, for benchmarks that need a long prompt in the cache and do
// not care what its rows hold.
#include "ggml-backend.h"

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph *graph) {
    (void)sched, (void)graph;
    return GGML_STATUS_SUCCESS;
}
