// A preload that counts the tokens that are really computed, below kvkeep and without its help.
// Every back end leaves the lookup of token embeddings to the CPU. COUNT_FILE gets a byte a token.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-cpu.h"

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void count(int64_t tokens) {
    int file = open(getenv("COUNT_FILE"), O_WRONLY | O_CLOEXEC);
    if (file < 0 || ftruncate(file, lseek(file, 0, SEEK_END) + tokens) != 0) abort();
    close(file);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    for (int i = 0; i < NEXT(ggml_graph_n_nodes)(graph); i++) {
        const struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, i);
        const struct ggml_tensor *table = node->src[0];
        // A graph also has the branches for other kinds of input, which do not run.
        if ((node->flags & GGML_TENSOR_FLAG_COMPUTE) && table &&
            strcmp(table->name, "token_embd.weight") == 0 &&
            strcmp(NEXT(ggml_op_name)(node->op), "GET_ROWS") == 0) {
            count(node->ne[1]);
        }
    }
    return NEXT(ggml_graph_compute)(graph, plan);
}
