// A preload that hides the Hadamard rotation's nodes from whoever walks a graph, and so leaves a
// hole in kvkeep's key. They are still computed.
#define _GNU_SOURCE
#include "ggml.h"
#include "next.h"

struct ggml_tensor *ggml_graph_node(struct ggml_cgraph *graph, int index) {
    static struct ggml_tensor nothing;
    struct ggml_tensor *node = NEXT(ggml_graph_node)(graph, index);
    return node->src[0] && strstr(node->src[0]->name, "_rot_l") ? &nothing : node;
}
