// Decodes the tokens on its standard input into a q8_0 cache, twice, and prints the milliseconds of
// the second time. With -DWITH_API it asks for the restore, and otherwise it knows nothing of kvkeep.
//
//     timed MODEL BATCH
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "llama.h"
#ifdef WITH_API
#include "kvkeep.h"
#endif

enum { CELLS = 32768 };

static llama_token tokens[CELLS];
static int8_t outputs[CELLS];

static void decode(struct llama_context *ctx, int start, int count) {
    for (int size = llama_n_batch(ctx); start < count; start += size) {
        llama_batch batch =
            llama_batch_get_one(tokens + start, size < count - start ? size : count - start);
        batch.logits = outputs + start;
        if (llama_decode(ctx, batch) != 0) exit(1);
    }
}

int main(int argc, char **argv) {
    int count = 0;
    while (count < CELLS && scanf("%d", &tokens[count]) == 1) count++;
    if (argc != 3 || count == 0) return 2;
    outputs[count - 1] = 1;

    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.type_k = params.type_v = GGML_TYPE_Q8_0;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.n_ctx = CELLS;
    params.n_batch = atoi(argv[2]);
    struct llama_context *ctx = model ? llama_init_from_model(model, params) : NULL;
    if (!ctx) return 2;
#ifdef WITH_API
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_request request = KVKEEP_REQUEST_INIT;
    kvkeep_cache *cache;
    kvkeep_attachment *attachment;
    if (kvkeep_cache_new(&options, &cache) || kvkeep_attach(cache, ctx, &attachment)) return 2;
#endif

    // The first time pays for attaching and for fresh memory. The pause lets background work end.
    int64_t time = 0;
    for (int round = 0; round < 2; round++) {
        llama_memory_seq_rm(llama_get_memory(ctx), 0, -1, -1);
        usleep(200000);
        int64_t start = llama_time_us();
        size_t restored = 0;
#ifdef WITH_API
        if (kvkeep_restore(attachment, &request, 0, tokens, count, &restored)) return 1;
#endif
        decode(ctx, restored, count);
        if (!llama_get_logits_ith(ctx, -1)) return 1;
        time = llama_time_us() - start;
        usleep(200000);
    }
    printf("%f\n", time / 1e3);
    llama_free(ctx);
    llama_model_free(model);
}
