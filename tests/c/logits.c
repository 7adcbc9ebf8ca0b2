// A program on llama.cpp's C API for one sequence of a real model. It knows nothing of kvkeep.
//
//     logits MODEL tokenize    writes a line of tokens for each text of its input. Texts end in NUL.
//     logits MODEL             runs the commands of its input, and writes each output's logits as f32:
//
//     decode OUTPUTS COUNT TOKEN...    a batch, of which the last OUTPUTS tokens want output
//     remove FROM TO                   llama_memory_seq_rm
//     add FROM TO DELTA                llama_memory_seq_add
//     tally                            logs how many tokens count.c has counted
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "llama.h"

enum { CELLS = 8192, BATCH = 2048 };

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

static int number(void) {
    int value;
    if (scanf("%d", &value) != 1) exit(2);
    return value;
}

static void tokenize(const struct llama_vocab *vocab) {
    char *text = NULL;
    size_t room = 0;
    for (ssize_t bytes; (bytes = getdelim(&text, &room, '\0', stdin)) > 0; puts("")) {
        llama_token *tokens = malloc(bytes * sizeof *tokens);
        int count = llama_tokenize(vocab, text, bytes - 1, tokens, bytes, false, true);
        for (int i = 0; i < count; i++) printf("%d ", tokens[i]);
        free(tokens);
    }
    free(text);
}

static void decode(struct llama_context *ctx, const struct llama_vocab *vocab) {
    static llama_token tokens[BATCH];
    static int8_t wanted[BATCH];
    int outputs = number(), count = number();
    if (count > BATCH) exit(2);
    for (int i = 0; i < count; i++) tokens[i] = number(), wanted[i] = i >= count - outputs;
    llama_batch batch = llama_batch_get_one(tokens, count);
    batch.logits = wanted;
    if (llama_decode(ctx, batch) != 0) exit(1);
    for (int i = count - outputs; i < count; i++) {
        fwrite(llama_get_logits_ith(ctx, i), sizeof(float), llama_vocab_n_tokens(vocab), stdout);
    }
}

static void run(struct llama_model *model) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = CELLS;
    params.n_batch = BATCH;
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *ctx = llama_init_from_model(model, params);
    if (!ctx) exit(1);
    for (char command[8]; scanf("%7s", command) == 1;) {
        if (strcmp(command, "decode") == 0) {
            decode(ctx, llama_model_get_vocab(model));
        } else if (strcmp(command, "tally") == 0) {
            struct stat count;
            if (stat(getenv("COUNT_FILE"), &count) != 0) exit(1);
            fprintf(stderr, "tally %ld\n", (long)count.st_size);
        } else if (strcmp(command, "add") == 0) {
            int from = number(), to = number();
            llama_memory_seq_add(llama_get_memory(ctx), 0, from, to, number());
        } else {
            int from = number(), to = number();
            if (!llama_memory_seq_rm(llama_get_memory(ctx), 0, from, to)) exit(1);
        }
    }
    llama_free(ctx);
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    llama_log_set(quiet, NULL);
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = argc > 2;
    struct llama_model *model = llama_model_load_from_file(argv[1], params);
    if (!model) return 1;
    params.vocab_only ? tokenize(llama_model_get_vocab(model)) : run(model);
    llama_model_free(model);
}
