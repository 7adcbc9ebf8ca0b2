// A team of agents with made-up prompts, for the programs that test KVCOMM.
#include <math.h>

#include "check.h"
#include "llama.h"

enum { LEAD = 40, QUESTION = 70, HEADING = 5, REPLY = 30, TAIL = 6, MAX_TOKENS = 512, BATCH = 96 };
enum { LENGTH = LEAD + QUESTION + HEADING + REPLY + TAIL, FIRST_WORD = 259, MAX_WORDS = 4096 };

static struct llama_model *model;
static struct llama_context_params params;

typedef struct {
    struct llama_context *context;
    kvkeep_attachment *attachment;
    kvkeep_anchors *anchors;
    kvkeep_request request;
} Host;

typedef struct {
    llama_token tokens[MAX_TOKENS];
    kvkeep_segment segments[8];
    size_t count, segment_count;
    uint64_t flags;
} Prompt;

typedef struct {
    float values[MAX_WORDS];
} Logits;

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

// Each option is a cache type, "flash" or "streams".
static inline void load(const char *path, int option_count, char **options) {
    llama_log_set(quiet, NULL);
    llama_backend_init();
    CHECK((model = llama_model_load_from_file(path, llama_model_default_params())) != NULL);
    params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    params.n_batch = params.n_ubatch = BATCH;
    params.n_seq_max = 3;
    params.n_ctx = 768;
    params.kv_unified = true;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    for (int i = 0; i < option_count; i++) {
        if (!strcmp(options[i], "flash")) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        if (!strcmp(options[i], "q8_0")) params.type_k = params.type_v = GGML_TYPE_Q8_0;
        if (!strcmp(options[i], "q4_0")) params.type_v = GGML_TYPE_Q4_0;
        if (!strcmp(options[i], "streams")) params.kv_unified = false;
    }
}

// Settings with spaces between them.
static inline kvkeep_result new_anchors(const char *text, kvkeep_anchors **anchors) {
    char copy[256], *rest;
    const char *settings[8];
    size_t count = 0;
    for (char *one = strtok_r(strcpy(copy, text), " ", &rest); one; one = strtok_r(NULL, " ", &rest)) {
        settings[count++] = one;
    }
    return kvkeep_anchors_new(settings, count, anchors);
}

static inline Host open_host(const char *setting, kvkeep_anchors *anchors) {
    Host host = {llama_init_from_model(model, params), NULL, anchors, KVKEEP_REQUEST_INIT};
    kvkeep_options options = {sizeof options, NULL, &setting, setting != NULL};
    kvkeep_cache *cache;
    CHECK(host.context != NULL);
    OK(kvkeep_cache_new(&options, &cache));
    OK(kvkeep_attach(cache, host.context, &host.attachment));
    kvkeep_cache_free(cache);
    return host;
}

static inline void close_host(Host *host) {
    kvkeep_attachment_free(host->attachment);
    llama_free(host->context);
}

static inline void append(Prompt *prompt, const char *placeholder, uint64_t seed, size_t count) {
    kvkeep_segment segment = {sizeof segment, prompt->count, prompt->count + count, placeholder};
    prompt->segments[prompt->segment_count++] = segment;
    while (count--) {
        seed = seed * 6364136223846793005u + 1442695040888963407u;
        prompt->tokens[prompt->count++] = FIRST_WORD + (seed >> 33) % 200;
    }
}

// An agent's prompt for a sample: a question, and another agent's reply to it.
static inline Prompt prompt_of(int agent, int sample) {
    Prompt prompt = {0};
    append(&prompt, NULL, 1000 + agent, LEAD);
    append(&prompt, "question", 2000 + sample, QUESTION);
    append(&prompt, NULL, 3000, HEADING);
    append(&prompt, "reply", 4000 + sample, REPLY);
    append(&prompt, NULL, 5000, TAIL);
    return prompt;
}

static inline size_t held(Host *host, int seq) {
    return llama_memory_seq_pos_max(llama_get_memory(host->context), seq) + 1;
}

static inline void clear(Host *host, int seq) {
    CHECK(llama_memory_seq_rm(llama_get_memory(host->context), seq, -1, -1));
}

// Decodes a prompt from where the sequence is, with output only for the prompt's last token.
static inline void feed(Host *host, int seq, const Prompt *prompt, size_t end) {
    llama_batch batch = llama_batch_init(BATCH, 0, 1);
    for (size_t next = held(host, seq); next < end;) {
        for (batch.n_tokens = 0; batch.n_tokens < BATCH && next < end; next++) {
            int i = batch.n_tokens++;
            batch.token[i] = prompt->tokens[next];
            batch.pos[i] = next;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = seq;
            batch.logits[i] = next + 1 == prompt->count;
        }
        CHECK(llama_decode(host->context, batch) == 0);
    }
    llama_batch_free(batch);
}

static inline Logits last_logits(Host *host) {
    Logits logits = {0};
    int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    CHECK(words <= MAX_WORDS);
    memcpy(logits.values, llama_get_logits_ith(host->context, -1), words * sizeof(float));
    return logits;
}

// Decodes the rest of a prompt, and clears the sequence.
static inline Logits answer(Host *host, int seq, const Prompt *prompt) {
    feed(host, seq, prompt, prompt->count);
    Logits logits = last_logits(host);
    clear(host, seq);
    return logits;
}

// llama.cpp's own logits, from the batches that the dense path has.
static inline Logits reference(Host *host, const Prompt *prompt) {
    feed(host, 0, prompt, prompt->segments[0].end);
    feed(host, 0, prompt, prompt->count - 1);
    return answer(host, 0, prompt);
}

static inline double distance(Logits a, Logits b) {
    double sum = 0;
    for (int i = 0; i < MAX_WORDS; i++) sum += pow(a.values[i] - b.values[i], 2);
    return sqrt(sum);
}

// Decodes a placeholder's content behind a short header, and shares all but its `withheld` last tokens.
static inline void share(Host *host, const Prompt *prompt, int index, size_t withheld) {
    kvkeep_segment segment = prompt->segments[index];
    size_t count = segment.end - segment.start - withheld;
    Prompt alone = {0};
    append(&alone, NULL, 6000, 4);
    memcpy(alone.tokens + 4, prompt->tokens + segment.start, count * sizeof(llama_token));
    alone.count += count;
    // On Mesa's Vulkan driver for the CPU, llama.cpp gets some batches of over 64 tokens wrong.
    feed(host, 1, &alone, alone.count / 2);
    feed(host, 1, &alone, alone.count);
    OK(kvkeep_share(host->attachment, host->anchors, &host->request, 1, 4, alone.count));
    clear(host, 1);
}

static inline Prompt shared_prompt(Host *host, int agent, int sample) {
    Prompt prompt = prompt_of(agent, sample);
    share(host, &prompt, 1, 0);
    share(host, &prompt, 3, 0);
    return prompt;
}

static inline kvkeep_result try_prefill(Host *host, int seq, const Prompt *p, kvkeep_outcome *done) {
    kvkeep_prompt prompt = {sizeof prompt, p->tokens, p->count, p->segments, p->segment_count, p->flags};
    return kvkeep_prefill(host->attachment, host->anchors, &host->request, seq, &prompt, done);
}

static inline kvkeep_outcome prefill(Host *host, int seq, const Prompt *prompt) {
    kvkeep_outcome done = KVKEEP_OUTCOME_INIT;
    OK(try_prefill(host, seq, prompt, &done));
    CHECK(done.tokens_restored + done.tokens_reused + done.tokens_computed == prompt->count - 1);
    CHECK(held(host, seq) == prompt->count - 1);
    CHECK(done.path == (done.tokens_reused ? KVKEEP_PATH_REUSE : KVKEEP_PATH_DENSE));
    return done;
}

// How many tokens a prefill reuses. The sequence is empty again afterwards.
static inline size_t reused(Host *host, Prompt prompt) {
    size_t count = prefill(host, 0, &prompt).tokens_reused;
    clear(host, 0);
    return count;
}
