// Misuses the API, and checks each error and that the context is as it was.
//
//     errors MODEL FOLDER
#include <math.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "llama.h"

enum { CELLS = 512, LENGTH = 300, HELD = 40, THREADS = 4, UNSET = 77777 };

static struct llama_model *model;
static const char *folder;
static llama_token prompt[2 * CELLS];
static const kvkeep_request anyone = KVKEEP_REQUEST_INIT;

static struct llama_context *ctx;
static kvkeep_attachment *attachment;

static struct llama_context *new_context(bool embeddings) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = CELLS;
    params.n_seq_max = THREADS;
    params.kv_unified = true;
    params.embeddings = embeddings;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_threads = params.n_threads_batch = 1;
    return llama_init_from_model(model, params);
}

static kvkeep_result open_with(const char *setting, kvkeep_cache **cache) {
    kvkeep_options options = {sizeof options, folder, &setting, 1};
    return kvkeep_cache_new(&options, cache);
}

static void start(const char *setting) {
    kvkeep_cache *cache;
    OK(open_with(setting, &cache));
    OK(kvkeep_attach(cache, ctx = new_context(false), &attachment));
    kvkeep_cache_free(cache);
}

static void stop(void) {
    kvkeep_attachment_free(attachment);
    llama_free(ctx);
}

// Decodes some of the prompt's tokens at their places, and returns one of the last logits.
static float feed(int seq, int from, int to) {
    llama_batch batch = llama_batch_init(CELLS, 0, 1);
    for (int at = from; at < to; at++) {
        int i = batch.n_tokens++;
        batch.token[i] = prompt[batch.pos[i] = at];
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = seq;
        batch.logits[i] = at + 1 == to;
    }
    CHECK(llama_decode(ctx, batch) == 0);
    llama_batch_free(batch);
    return llama_get_logits_ith(ctx, -1)[300];
}

static int length_of(int seq) {
    return llama_memory_seq_pos_max(llama_get_memory(ctx), seq) + 1;
}

static size_t found(void) {
    size_t count;
    OK(kvkeep_lookup(attachment, &anyone, prompt, LENGTH, &count));
    return count;
}

static void opening(void) {
    kvkeep_cache *cache = NULL;
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    FAILS(NULL_ARGUMENT, kvkeep_cache_new(NULL, &cache));
    FAILS(NULL_ARGUMENT, kvkeep_cache_new(&options, NULL));
    FAILS(NULL_ARGUMENT, open_with(NULL, &cache));
    FAILS(INVALID_ARGUMENT, open_with("disk", &cache));
    FAILS(INVALID_ARGUMENT, open_with("disc=1G", &cache));
    CHECK(strstr(kvkeep_last_error(), "disc: no such setting") != NULL);
    FAILS(INVALID_ARGUMENT, open_with("block-size=0", &cache));
    CHECK(strstr(kvkeep_last_error(), "block-size: invalid value '0'") != NULL);
    options.dir = "/dev/null/cache";
    FAILS(STORAGE, kvkeep_cache_new(&options, &cache));

    // The short struct is on the heap, where reading beyond it shows.
    size_t *cut = malloc(sizeof *cut);
    for (*cut = 0; *cut <= sizeof *cut; *cut += sizeof *cut) {
        FAILS(STRUCT_SIZE, kvkeep_cache_new((kvkeep_options *)cut, &cache));
    }
    *cut = (size_t)-1;
    FAILS(STRUCT_SIZE, kvkeep_cache_new((kvkeep_options *)cut, &cache));
    struct { kvkeep_options known; size_t newer; } later = {{sizeof later, folder, NULL, 0}, 1};
    FAILS(STRUCT_SIZE, kvkeep_cache_new(&later.known, &cache));
    CHECK(cache == NULL);
    later.newer = 0;
    OK(kvkeep_cache_new(&later.known, &cache));

    struct { kvkeep_stats known; uint64_t newer; } stats = {KVKEEP_STATS_INIT, UNSET};
    OK(kvkeep_cache_stats(cache, &stats.known));
    CHECK(stats.newer == UNSET);
    stats.known.size = sizeof stats;
    OK(kvkeep_cache_stats(cache, &stats.known));
    CHECK(stats.newer == 0 && stats.known.size == sizeof stats);
    *cut = sizeof *cut;
    FAILS(STRUCT_SIZE, kvkeep_cache_stats(cache, (kvkeep_stats *)cut));
    FAILS(NULL_ARGUMENT, kvkeep_cache_stats(cache, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_cache_stats(NULL, &stats.known));
    free(cut);

    kvkeep_attachment *second = NULL;
    FAILS(NULL_ARGUMENT, kvkeep_attach(cache, NULL, &second));
    FAILS(UNSUPPORTED, kvkeep_attach(cache, ctx = new_context(true), &second));
    CHECK(strstr(kvkeep_last_error(), "embeddings") != NULL);
    llama_free(ctx);
    start("namespace=");
    FAILS(NULL_ARGUMENT, kvkeep_attach(NULL, ctx, &second));
    FAILS(NULL_ARGUMENT, kvkeep_attach(cache, ctx, NULL));
    FAILS(ALREADY_ATTACHED, kvkeep_attach(cache, ctx, &second));
    CHECK(second == NULL && found() == 0);
    stop();
    kvkeep_cache_free(cache);
    kvkeep_cache_free(NULL);
    kvkeep_attachment_free(NULL);
}

// Leaves the prompt in the cache.
static void requesting(void) {
    size_t n = UNSET;
    start("namespace=");
    feed(0, 0, HELD);
    float next = feed(0, HELD, HELD + 1);
    feed(0, HELD + 1, LENGTH);
    OK(kvkeep_store(attachment, &anyone, 0, &n));
    CHECK(n == LENGTH);
    llama_memory_clear(llama_get_memory(ctx), true);
    // These leave too few cells for the prompt.
    feed(1, 0, CELLS - LENGTH + HELD);
    float last = feed(0, 0, HELD);

    n = UNSET;
    kvkeep_attachment *a = attachment;
    FAILS(NULL_ARGUMENT, kvkeep_restore(NULL, &anyone, 0, prompt, LENGTH, &n));
    FAILS(NULL_ARGUMENT, kvkeep_restore(a, NULL, 0, prompt, LENGTH, &n));
    FAILS(NULL_ARGUMENT, kvkeep_restore(a, &anyone, 0, NULL, LENGTH, &n));
    FAILS(NULL_ARGUMENT, kvkeep_restore(a, &anyone, 0, prompt, LENGTH, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_store(a, &anyone, 0, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_lookup(a, &anyone, prompt, LENGTH, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_prefetch(a, &anyone, NULL, LENGTH));
    FAILS(NULL_ARGUMENT, kvkeep_pin(a, NULL, prompt, LENGTH));
    FAILS(NULL_ARGUMENT, kvkeep_unpin(NULL, &anyone, prompt, LENGTH));
    FAILS(NULL_ARGUMENT, kvkeep_defragment(a, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_flush(NULL));
    kvkeep_request cut = {sizeof cut - 1, NULL, 0}, unsized = {sizeof cut, "tenant", 0};
    kvkeep_request missing = {sizeof cut, NULL, 6};
    FAILS(STRUCT_SIZE, kvkeep_store(a, &cut, 0, &n));
    FAILS(INVALID_ARGUMENT, kvkeep_store(a, &unsized, 0, &n));
    FAILS(NULL_ARGUMENT, kvkeep_store(a, &missing, 0, &n));
    FAILS(INVALID_ARGUMENT, kvkeep_restore(a, &anyone, 0, prompt, (size_t)-1, &n));
    const int sequences[] = {-1, THREADS, INT32_MAX, INT32_MIN};
    const int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    const int tokens[] = {-1, words, INT32_MAX, INT32_MIN};
    for (int i = 0; i < 4; i++) {
        FAILS(UNKNOWN_SEQUENCE, kvkeep_restore(a, &anyone, sequences[i], prompt, LENGTH, &n));
        FAILS(UNKNOWN_SEQUENCE, kvkeep_store(a, &anyone, sequences[i], &n));
        llama_token wrong[] = {prompt[0], prompt[1], prompt[2], prompt[3]};
        wrong[i] = tokens[i];
        FAILS(UNKNOWN_TOKEN, kvkeep_restore(a, &anyone, 2, wrong, 4, &n));
        FAILS(UNKNOWN_TOKEN, kvkeep_lookup(a, &anyone, wrong, 4, &n));
        FAILS(UNKNOWN_TOKEN, kvkeep_pin(a, &anyone, wrong, 4));
    }
    FAILS(MISMATCH, kvkeep_restore(a, &anyone, 0, prompt + 1, LENGTH, &n));
    FAILS(MISMATCH, kvkeep_restore(a, &anyone, 0, prompt, HELD, &n));
    FAILS(CONTEXT_FULL, kvkeep_restore(a, &anyone, 2, prompt, CELLS + 1, &n));
    FAILS(CONTEXT_FULL, kvkeep_restore(a, &anyone, 2, prompt, LENGTH, &n));
    FAILS(CONTEXT_FULL, kvkeep_restore(a, &anyone, 0, prompt, LENGTH, &n));
    llama_set_embeddings(ctx, true);
    FAILS(UNSUPPORTED, kvkeep_restore(a, &anyone, 0, prompt, LENGTH, &n));
    llama_set_embeddings(ctx, false);

    CHECK(n == UNSET && llama_get_logits_ith(ctx, HELD - 1)[300] == last);
    CHECK(length_of(0) == HELD && length_of(1) == CELLS - LENGTH + HELD && length_of(2) == 0);
    CHECK(fabsf(feed(0, HELD, HELD + 1) - next) < 5e-4);
    OK(kvkeep_restore(a, &anyone, 2, NULL, 0, &n));
    CHECK(n == 0);
    llama_memory_seq_rm(llama_get_memory(ctx), 1, -1, -1);
    OK(kvkeep_restore(a, &anyone, 0, prompt, LENGTH, &n));
    CHECK(n >= LENGTH - 4 && (int)n == length_of(0));

    if (fork() == 0) _exit(kvkeep_lookup(a, &anyone, prompt, LENGTH, &n));
    int status;
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == KVKEEP_ERROR_UNSUPPORTED);
    stop();
}

static void *intrude(void *unused) {
    size_t n;
    FAILS(BUSY, kvkeep_restore(attachment, &anyone, 1, prompt, LENGTH, &n));
    FAILS(BUSY, kvkeep_store(attachment, &anyone, 0, &n));
    FAILS(BUSY, kvkeep_flush(attachment));
    return unused;
}

// Runs in the middle of a decode.
static bool interrupt(void *count) {
    pthread_t other;
    if ((*(int *)count)++ == 0) {
        CHECK(pthread_create(&other, NULL, intrude, NULL) == 0 && pthread_join(other, NULL) == 0);
        intrude(NULL);
    }
    return false;
}

static void *compete(void *unused) {
    for (int round = 0; round < 200; round++) {
        size_t n = UNSET;
        kvkeep_result result = round % 2 ? kvkeep_store(attachment, &anyone, 1, &n)
                                         : kvkeep_restore(attachment, &anyone, 1, prompt, LENGTH, &n);
        CHECK(result == KVKEEP_OK ? n < LENGTH : result == KVKEEP_ERROR_BUSY && n == UNSET);
    }
    return unused;
}

static void threading(void) {
    start("namespace=");
    int interrupts = 0;
    llama_set_abort_callback(ctx, interrupt, &interrupts);
    feed(0, 0, HELD);
    CHECK(interrupts > 0 && length_of(0) == HELD && length_of(1) == 0);
    float last = feed(0, HELD, LENGTH);
    llama_memory_clear(llama_get_memory(ctx), true);
    llama_set_abort_callback(ctx, NULL, NULL);

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, compete, NULL) == 0);
    compete(NULL);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    size_t n;
    OK(kvkeep_restore(attachment, &anyone, 1, prompt, LENGTH, &n));
    CHECK(n == found() && fabsf(feed(1, n, LENGTH) - last) < 5e-4);
    stop();
}

// Each order is a permutation of the cache, the attachment and the context. Each has its namespace.
static void freeing(void) {
    const char *orders[] = {"cax", "cxa", "acx", "axc", "xca", "xac"};
    for (int i = 0; i < 6; i++) {
        char setting[32];
        size_t n;
        kvkeep_cache *cache;
        sprintf(setting, "namespace=%s", orders[i]);
        OK(open_with(setting, &cache));
        OK(kvkeep_attach(cache, ctx = new_context(false), &attachment));
        CHECK(found() == 0);
        feed(0, 0, LENGTH);
        OK(kvkeep_store(attachment, &anyone, 0, &n));
        for (const char *step = orders[i]; *step; step++) {
            if (*step == 'c') kvkeep_cache_free(cache);
            if (*step == 'a') kvkeep_attachment_free(attachment), attachment = NULL;
            if (*step == 'x') llama_free(ctx), ctx = NULL;
            if (attachment && !ctx) FAILS(CONTEXT_FREED, kvkeep_store(attachment, &anyone, 0, &n));
            if (ctx) feed(0, length_of(0), length_of(0) + 1);
        }
        start(setting);
        CHECK(found() >= LENGTH - 4);
        stop();
    }
}

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && !strcmp(kvkeep_last_error(), ""));
    llama_log_set(quiet, NULL);
    llama_backend_init();
    model = llama_model_load_from_file(argv[1], llama_model_default_params());
    folder = argv[2];
    for (int i = 0; i < 2 * CELLS; i++) prompt[i] = 259 + i * i % 241;
    opening();
    requesting();
    threading();
    freeing();
    llama_model_free(model);
    return 0;
}
