// A preload that counts the tokens that are really computed, below kvkeep and without its help.
// Every back end leaves the lookup of token embeddings to the CPU. COUNT_FILE gets a byte a token.
//
// With -DWRAPPED it is part of a static program, which is linked with --wrap=ggml_graph_compute.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-cpu.h"

#ifdef WRAPPED
__typeof__(ggml_graph_compute) __real_ggml_graph_compute;
#define NEXT(name) name
#define REAL __real_ggml_graph_compute
#define ggml_graph_compute __wrap_ggml_graph_compute
#else
// A ggml that was opened with RTLD_LOCAL is only found through the library that calls.
static void *next(const char *name, void *caller) {
    Dl_info library;
    void *found = dlsym(RTLD_NEXT, name);
    if (found || !dladdr(caller, &library)) return found;
    return dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}
#define NEXT(name) ((__typeof__(&name))next(#name, __builtin_return_address(0)))
#define REAL NEXT(ggml_graph_compute)
#endif

static void count(int64_t tokens) {
    int file = open(getenv("COUNT_FILE"), O_WRONLY | O_CLOEXEC);
    if (file < 0 || ftruncate(file, lseek(file, 0, SEEK_END) + tokens) != 0) abort();
    close(file);
}

// Inlined, so that NEXT knows who has called.
static inline __attribute__((always_inline)) void count_tokens(struct ggml_cgraph *graph) {
    __typeof__(&ggml_graph_node) node_at = NEXT(ggml_graph_node);
    int nodes = NEXT(ggml_graph_n_nodes)(graph), flags = 0;
    for (int i = 0; i < nodes; i++) flags |= node_at(graph, i)->flags;
    for (int i = 0; i < nodes; i++) {
        const struct ggml_tensor *node = node_at(graph, i), *table = node->src[0];
        // A newer graph also has the branches for other kinds of input, which do not run.
        bool runs = (node->flags & GGML_TENSOR_FLAG_COMPUTE) || !(flags & GGML_TENSOR_FLAG_COMPUTE);
        if (runs && table && strcmp(table->name, "token_embd.weight") == 0 &&
            strcmp(NEXT(ggml_op_name)(node->op), "GET_ROWS") == 0) {
            count(node->ne[1]);
        }
    }
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    count_tokens(graph);
    return REAL(graph, plan);
}
