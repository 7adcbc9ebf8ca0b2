// Opens libkvkeep itself, before or after it loads a model, and prints what becomes of a prompt:
// the result of attaching, how many tokens are restored, and a logit.
//
//     late LIBKVKEEP MODEL before|after
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "kvkeep.h"
#include "llama.h"

#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

enum { LENGTH = 100 };

int main(int argc, char **argv) {
    void *library = argc == 4 && !strcmp(argv[3], "before") ? dlopen(argv[1], RTLD_NOW) : NULL;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[2], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *ctx = llama_init_from_model(model, params);
    if (!ctx || !(library = dlopen(argv[1], RTLD_NOW))) return 2;

    llama_token prompt[LENGTH];
    for (int i = 0; i < LENGTH; i++) prompt[i] = 300 + i;
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_request request = KVKEEP_REQUEST_INIT;
    kvkeep_cache *cache;
    kvkeep_attachment *attachment = NULL;
    size_t restored = 0, stored;
    if (CALL(kvkeep_cache_new)(&options, &cache) != KVKEEP_OK) return 2;
    kvkeep_result result = CALL(kvkeep_attach)(cache, ctx, &attachment);
    fprintf(stderr, "kvkeep: = %s\n", CALL(kvkeep_last_error)());
    if (attachment) CALL(kvkeep_restore)(attachment, &request, 0, prompt, LENGTH, &restored);
    if (llama_decode(ctx, llama_batch_get_one(prompt + restored, LENGTH - restored)) != 0) return 2;
    if (attachment) CALL(kvkeep_store)(attachment, &request, 0, &stored);
    printf("%d %zu %f\n", result, restored, llama_get_logits_ith(ctx, -1)[300]);

    CALL(kvkeep_attachment_free)(attachment);
    CALL(kvkeep_cache_free)(cache);
    dlclose(library);
    llama_free(ctx);
    llama_model_free(model);
    return 0;
}
