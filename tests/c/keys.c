// Decodes the same tokens at each of some positions, and writes the keys that llama.cpp then holds.
//
//     keys MODEL TYPE TOKENS POSITION...
//
// For each position and each layer with keys, standard output gets the position, the layer and the
// size of the rows as 32-bit words, and then the rows.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { FIRST_WORD = 259, WORDS = 253 };

static uint32_t position;

// A state's format depends on the version and on the kind of memory. The reads that fill it do not.
void ggml_backend_tensor_get(const struct ggml_tensor *tensor, void *data, size_t offset,
                             size_t size) {
    __typeof__(ggml_backend_tensor_get) *real = dlsym(RTLD_NEXT, "ggml_backend_tensor_get");
    real(tensor, data, offset, size);
    uint32_t header[] = {position, 0, size};
    if (sscanf(tensor->name, "cache_k_l%u", &header[1]) != 1) return;
    fwrite(header, sizeof header, 1, stdout);
    fwrite(data, size, 1, stdout);
}

static enum ggml_type type_named(const char *name) {
    enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32, GGML_TYPE_Q8_0};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (!strcmp(ggml_type_name(types[i]), name)) return types[i];
    }
    exit(2);
}

static void write_keys(struct llama_context *ctx, int tokens) {
    llama_memory_clear(llama_get_memory(ctx), true);
    llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; i++) {
        batch.token[i] = FIRST_WORD + i * 37 % WORDS;
        batch.pos[i] = position + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = i + 1 == tokens;
    }
    if (llama_decode(ctx, batch) != 0) exit(2);
    llama_batch_free(batch);

    size_t size = llama_state_seq_get_size(ctx, 0);
    uint8_t *state = malloc(size);
    if (!state || llama_state_seq_get_data(ctx, state, size, 0) == 0) exit(2);
    free(state);
}

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], model_params);
    if (!model) return 2;

    struct llama_context_params params = llama_context_default_params();
    params.type_k = params.type_v = type_named(argv[2]);
    // Flash attention adds noise to the later layers, but quantized values need it.
    params.flash_attn_type = ggml_is_quantized(params.type_v) ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                              : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_threads = params.n_threads_batch = 1;
    params.n_ctx = params.n_batch = params.n_ubatch = atoi(argv[3]);
    params.op_offload = false;
    struct llama_context *ctx = llama_init_from_model(model, params);
    if (!ctx) return 2;

    for (int i = 4; i < argc; i++) {
        position = atoi(argv[i]);
        write_keys(ctx, atoi(argv[3]));
    }
    llama_free(ctx);
    llama_model_free(model);
    return 0;
}
