// Predicts the token behind a prompt. A second run restores the prompt, and computes only its end.
//
//     cc restore.c $(pkg-config --cflags --libs kvkeep llama) -o restore
//     ./restore model.gguf "A long prompt" [TENANT]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvkeep.h>
#include <llama.h>

static void require(int holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "restore: %s\n", problem);
        exit(1);
    }
}

static void check(kvkeep_result result) {
    require(result == KVKEEP_OK, kvkeep_last_error());
}

int main(int argc, char **argv) {
    require(argc >= 3, "usage: restore MODEL PROMPT [TENANT]");
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model != NULL, "cannot load the model");
    const struct llama_vocab *vocab = llama_model_get_vocab(model);

    int length = (int)strlen(argv[2]);
    int count = -llama_tokenize(vocab, argv[2], length, NULL, 0, true, false);
    llama_token *tokens = malloc(count * sizeof *tokens);
    require(count > 0 && tokens != NULL, "cannot tokenize the prompt");
    llama_tokenize(vocab, argv[2], length, tokens, count, true, false);

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = count + 64;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context != NULL, "cannot make a context");

    // The folder and the budgets come from the KVKEEP_* variables.
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_cache *cache;
    kvkeep_attachment *attachment;
    check(kvkeep_cache_new(&options, &cache));
    check(kvkeep_attach(cache, context, &attachment));

    kvkeep_request request = KVKEEP_REQUEST_INIT;
    if (argc > 3) {
        request.salt = argv[3];
        request.salt_size = strlen(argv[3]);
    }
    size_t restored, stored;
    check(kvkeep_restore(attachment, &request, 0, tokens, count, &restored));
    struct llama_batch rest = llama_batch_get_one(tokens + restored, count - (int)restored);
    require(llama_decode(context, rest) == 0, "cannot decode the prompt");
    check(kvkeep_store(attachment, &request, 0, &stored));

    struct llama_sampler *greedy = llama_sampler_init_greedy();
    llama_token next = llama_sampler_sample(greedy, context, -1);
    printf("restored %zu of %d tokens, and the next is %d\n", restored, count, next);

    llama_sampler_free(greedy);
    kvkeep_attachment_free(attachment);
    kvkeep_cache_free(cache);
    llama_free(context);
    llama_model_free(model);
    free(tokens);
    return 0;
}
