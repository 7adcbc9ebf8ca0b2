// A program on llama.cpp's C API that writes the logits of a text's tokens behind a prefix, as f32.
//
//     divergence MODEL TEXT PREFIX SCORED BATCH FLASH
//
// It decodes the prefix in batches of BATCH tokens without output, and the scored tokens in one.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { CELLS = 2048, TEXT_BYTES = 1 << 16 };

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

static void decode(struct llama_context *ctx, llama_token *tokens, int count, bool outputs) {
    static int8_t wanted[CELLS];
    llama_batch batch = llama_batch_get_one(tokens, count);
    batch.logits = memset(wanted, outputs, count);
    if (llama_decode(ctx, batch) != 0) exit(1);
}

int main(int argc, char **argv) {
    if (argc != 7) return 2;
    int prefix = atoi(argv[3]), scored = atoi(argv[4]), batch = atoi(argv[5]);

    llama_log_set(quiet, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.flash_attn_type = atoi(argv[6]);
    params.n_ctx = params.n_batch = CELLS;
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *ctx = model ? llama_init_from_model(model, params) : NULL;
    FILE *file = fopen(argv[2], "r");
    if (!ctx || !file) return 2;

    static char text[TEXT_BYTES];
    static llama_token tokens[TEXT_BYTES];
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    int bytes = fread(text, 1, TEXT_BYTES, file);
    if (llama_tokenize(vocab, text, bytes, tokens, TEXT_BYTES, true, true) < prefix + scored) return 2;

    for (int start = 0; start < prefix; start += batch) {
        decode(ctx, tokens + start, batch < prefix - start ? batch : prefix - start, false);
    }
    decode(ctx, tokens + prefix, scored, true);
    for (int i = 0; i < scored; i++) {
        fwrite(llama_get_logits_ith(ctx, i), sizeof(float), llama_vocab_n_tokens(vocab), stdout);
    }
    llama_free(ctx);
    llama_model_free(model);
}
