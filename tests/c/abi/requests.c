// script.c with calls of kvkeep's API. With -DSTOCK those do nothing, and the program is the control.
// Each logs "kvkeep: = CALL RESULT NUMBER", so the standard output is the same either way.
#include <stdbool.h>

static bool more_calls(const char *call);
#define MORE_CALLS
#include "../script.c"

enum { MAX_TOKENS = 4096 };

static llama_token prompt[MAX_TOKENS];
static int prompt_length;

// SEQUENCE END: decodes the prompt from where the sequence is, and prints the last log-probabilities.
static void feed(void) {
    int seq = number(), end = number(), status = 0;
    int next = llama_memory_seq_pos_max(llama_get_memory(ctx), seq) + 1;
    llama_batch batch = llama_batch_init(BATCH, 0, 1);
    while (next < end && status == 0) {
        batch.n_tokens = end - next < BATCH ? end - next : BATCH;
        for (int i = 0; i < batch.n_tokens; i++, next++) {
            batch.token[i] = prompt[next];
            batch.pos[i] = next;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = seq;
            batch.logits[i] = next + 1 == end;
        }
        status = run(batch);
    }
    llama_batch_free(batch);
    if (status != 0) exit(3);
    const float *logits = llama_get_logits_ith(ctx, -1);
    double sum = 0;
    int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    for (int i = 0; i < words; i++) sum += exp(logits[i]);
    printf("0");
    for (int i = 0; i < SHOWN; i++) printf(" %f", logits[FIRST_WORD + i] - log(sum));
    puts("");
}

// PATH SEQUENCE: saves a sequence that holds the prompt, or loads one.
static void use_file(bool saves) {
    char path[256];
    size_t count;
    static llama_token loaded[MAX_TOKENS];
    if (scanf("%255s", path) != 1) exit(2);
    size_t size = saves ? llama_state_seq_save_file(ctx, path, number(), prompt, prompt_length)
                        : llama_state_seq_load_file(ctx, path, number(), loaded, MAX_TOKENS, &count);
    if (size == 0) exit(3);
}

#ifdef STOCK
static void ask(const char *call, const char *argument) {
    (void)call, (void)argument;
}
#else
#include "kvkeep.h"

static kvkeep_cache *cache;
static kvkeep_attachment *attachment;

// At the program's end this comes behind `llama_free`.
__attribute__((destructor)) static void detach(void) {
    kvkeep_attachment_free(attachment);
    kvkeep_cache_free(cache);
    attachment = NULL, cache = NULL;
}

// The argument is settings with commas between them, or "-".
static kvkeep_result attach(char *argument) {
    const char *settings[8];
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    options.settings = settings;
    for (char *one = strtok(argument, ","); one && *one != '-'; one = strtok(NULL, ",")) {
        settings[options.setting_count++] = one;
    }
    kvkeep_result result = kvkeep_cache_new(&options, &cache);
    return result == KVKEEP_OK ? kvkeep_attach(cache, ctx, &attachment) : result;
}

static void ask(const char *call, char *argument) {
    static char salt[256];
    static kvkeep_request request = KVKEEP_REQUEST_INIT;
    kvkeep_attachment *a = attachment;
    kvkeep_stats stats = KVKEEP_STATS_INIT;
    kvkeep_result r = KVKEEP_OK;
    size_t n = 0, count = prompt_length;
    int seq = atoi(argument);
    if (!strcmp(call, "salt")) {
        request.salt = *argument == '-' ? NULL : strcpy(salt, argument);
        request.salt_size = request.salt ? strlen(salt) : 0;
        return;
    }
    if (!strcmp(call, "attach")) r = attach(argument);
    else if (!strcmp(call, "detach")) detach();
    else if (!strcmp(call, "restore")) r = kvkeep_restore(a, &request, seq, prompt, count, &n);
    else if (!strcmp(call, "store")) r = kvkeep_store(a, &request, seq, &n);
    else if (!strcmp(call, "lookup")) r = kvkeep_lookup(a, &request, prompt, count, &n);
    else if (!strcmp(call, "prefetch")) r = kvkeep_prefetch(a, &request, prompt, count);
    else if (!strcmp(call, "pin")) r = kvkeep_pin(a, &request, prompt, count);
    else if (!strcmp(call, "unpin")) r = kvkeep_unpin(a, &request, prompt, count);
    else if (!strcmp(call, "flush")) r = kvkeep_flush(a);
    else if (!strcmp(call, "defragment")) r = kvkeep_defragment(a, &n);
    else if (!strcmp(call, "stats")) r = kvkeep_cache_stats(cache, &stats), n = stats.tokens_restored;
    else exit(2);
    fprintf(stderr, "kvkeep: = %s %d %zu\n", call, r, n);
}
#endif

// A call of the API is "api NAME ARGUMENT".
static bool more_calls(const char *call) {
    char name[16], argument[256];
    if (!strcmp(call, "prompt")) {
        prompt_length = number();
        for (int i = 0; i < prompt_length; i++) prompt[i] = number();
    } else if (!strcmp(call, "feed")) feed();
    else if (!strcmp(call, "vanish")) fflush(stdout), _exit(0);
    else if (!strcmp(call, "save-file")) use_file(true);
    else if (!strcmp(call, "load-file")) use_file(false);
    else if (!strcmp(call, "api") && scanf("%15s %255s", name, argument) == 2) ask(name, argument);
    else return false;
    return true;
}
