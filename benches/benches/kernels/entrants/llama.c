// Makes a llama.cpp context for llama.rs. It is in C because the layout of llama.cpp's parameters
// changes between versions, and only the headers of the build in use know it.

#include <stdio.h>

#include "llama.h"

enum { BATCH_TOKENS = 512 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static bool decode(struct llama_context *context, int tokens) {
    llama_token batch[BATCH_TOKENS] = {0};
    for (int left = tokens; left > 0; left -= BATCH_TOKENS) {
        const int count = left < BATCH_TOKENS ? left : BATCH_TOKENS;
        if (llama_decode(context, llama_batch_get_one(batch, count)) != 0) return false;
    }
    return true;
}

void close_context(struct llama_context *context) {
    struct llama_model *model = (struct llama_model *)llama_get_model(context);
    llama_free(context);
    llama_model_free(model);
}

// A context with a q8_0 cache of `cells`, whose sequence 0 has `tokens`. NULL on failure.
struct llama_context *open_context(const char *path, int cells, int tokens, bool on_gpu) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    ggml_backend_dev_t devices[2] = {NULL, NULL};
    if (on_gpu && !(devices[0] = ggml_backend_dev_by_name("CUDA0"))) {
        fputs("this llama.cpp has no CUDA device\n", stderr);
        return NULL;
    }
    struct llama_model_params weights = llama_model_default_params();
    weights.devices = devices;
    weights.n_gpu_layers = on_gpu ? 999 : 0;
    struct llama_model *model = llama_model_load_from_file(path, weights);
    if (!model) return NULL;

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = cells;
    settings.type_k = settings.type_v = GGML_TYPE_Q8_0;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) {
        llama_model_free(model);
    } else if (!decode(context, tokens)) {
        close_context(context);
        context = NULL;
    }
    return context;
}
