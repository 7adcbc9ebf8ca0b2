// A program on llama.cpp's C API that decodes the tokens on its standard input into a q8_0 cache.
//
//     long_prompt MODEL BATCH [state]
//
// With `state`, it saves all but the last token and loads them twice into the empty sequence. It
// prints the milliseconds of `llama_state_seq_set_data`: as it is, and without copying rows.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

enum { CELLS = 32768 };

static bool skips_copies;

void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset,
                             size_t size) {
    static __typeof__(&ggml_backend_tensor_set) real;
    if (!real) real = dlsym(RTLD_NEXT, "ggml_backend_tensor_set");
    if (!skips_copies) real(tensor, data, offset, size);
}

static void time_loads(struct llama_context *ctx, int tokens) {
    llama_memory_seq_rm(llama_get_memory(ctx), 0, tokens, -1);
    size_t size = llama_state_seq_get_size(ctx, 0);
    uint8_t *state = malloc(size);
    if (!state || llama_state_seq_get_data(ctx, state, size, 0) != size) exit(1);
    for (int round = 0; round < 2; round++) {
        skips_copies = round == 1;
        llama_memory_seq_rm(llama_get_memory(ctx), 0, -1, -1);
        int64_t start = llama_time_us();
        if (llama_state_seq_set_data(ctx, state, size, 0) != size) exit(1);
        printf("%f\n", (llama_time_us() - start) / 1e3);
    }
    free(state);
}

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

int main(int argc, char **argv) {
    static llama_token tokens[CELLS];
    int count = 0;
    while (count < CELLS && scanf("%d", &tokens[count]) == 1) count++;

    llama_log_set(quiet, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.type_k = params.type_v = GGML_TYPE_Q8_0;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.n_ctx = CELLS;
    params.n_batch = atoi(argv[2]);
    struct llama_context *ctx = model ? llama_init_from_model(model, params) : NULL;
    if (!ctx) return 2;

    int8_t *outputs = calloc(count, 1);
    outputs[count - 1] = 1;
    for (int start = 0, size = params.n_batch; start < count; start += size) {
        llama_batch batch =
            llama_batch_get_one(tokens + start, size < count - start ? size : count - start);
        batch.logits = outputs + start;
        if (llama_decode(ctx, batch) != 0) return 1;
    }
    if (argc > 3) time_loads(ctx, count - 1);
    llama_free(ctx);
    llama_model_free(model);
}
