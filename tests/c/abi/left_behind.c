// Frees a model and never its context, as safe Rust can. It prints what the cache had of its prompt.
//
//     left_behind MODEL
#include "check.h"
#include "llama.h"

enum { LENGTH = 100 };

struct llama_context *ctx;

int main(int argc, char **argv) {
    CHECK(argc == 2);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    ctx = llama_init_from_model(model, params);

    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_request request = KVKEEP_REQUEST_INIT;
    kvkeep_cache *cache;
    kvkeep_attachment *attachment;
    OK(kvkeep_cache_new(&options, &cache));
    OK(kvkeep_attach(cache, ctx, &attachment));

    llama_token prompt[LENGTH];
    for (int i = 0; i < LENGTH; i++) prompt[i] = 259 + i;
    size_t count;
    OK(kvkeep_lookup(attachment, &request, prompt, LENGTH, &count));
    printf("%zu\n", count);
    CHECK(llama_decode(ctx, llama_batch_get_one(prompt, LENGTH)) == 0);
    OK(kvkeep_store(attachment, &request, 0, &count));

    llama_model_free(model);
    FAILS(CONTEXT_FREED, kvkeep_lookup(attachment, &request, prompt, LENGTH, &count));
    kvkeep_attachment_free(attachment);
    kvkeep_cache_free(cache);
    return 0;
}
