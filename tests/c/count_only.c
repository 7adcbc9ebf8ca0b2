// A preload that goes behind count.c. It skips all arithmetic as no_compute.c does, but has the
// tokens counted first.
#include "ggml-backend.h"
#include "ggml-cpu.h"

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph *graph) {
    (void)sched;
    // The loader binds this call to count.c, which then calls the function below.
    return ggml_graph_compute(graph, NULL);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    (void)graph, (void)plan;
    return GGML_STATUS_SUCCESS;
}
