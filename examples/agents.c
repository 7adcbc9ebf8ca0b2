// A writer answers each question, and a critic reads the question and that answer. Once the critic
// has two anchors that are long enough, it computes only the last token of its prompt.
//
//     cc agents.c $(pkg-config --cflags --libs kvkeep llama) -o agents
//     ./agents model.gguf QUESTION...
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvkeep.h>
#include <llama.h>

enum { MAX_TOKENS = 2048, MAX_SEGMENTS = 5, REPLY_TOKENS = 24 };

static const struct llama_vocab *vocab;
static struct llama_context *context;
static kvkeep_attachment *attachment;
static kvkeep_anchors *anchors;
static const kvkeep_request request = KVKEEP_REQUEST_INIT;

static llama_token tokens[MAX_TOKENS];
static kvkeep_segment segments[MAX_SEGMENTS];
static kvkeep_prompt prompt = {sizeof prompt, tokens, 0, segments, 0, 0};

static void require(int holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "agents: %s\n", problem);
        exit(1);
    }
}

static void check(kvkeep_result result) {
    require(result == KVKEEP_OK, kvkeep_last_error());
}

static void add_tokens(const char *placeholder, const llama_token *added, int count) {
    size_t start = prompt.token_count;
    require(count >= 0 && start + count + REPLY_TOKENS <= MAX_TOKENS, "the prompt is too long");
    memcpy(tokens + start, added, count * sizeof *added);
    prompt.token_count += count;
    segments[prompt.segment_count++] =
        (kvkeep_segment){sizeof(kvkeep_segment), start, start + count, placeholder};
}

// Each segment is tokenized on its own, so that content has the same tokens for all its readers.
static void add_text(const char *placeholder, const char *text) {
    llama_token added[MAX_TOKENS];
    bool is_first = prompt.token_count == 0;
    int count = llama_tokenize(vocab, text, (int)strlen(text), added, MAX_TOKENS, is_first, false);
    add_tokens(placeholder, added, count);
}

// Answers the prompt in sequence 0, and shares the reply.
static void answer(const char *agent, llama_token reply[REPLY_TOKENS]) {
    kvkeep_outcome outcome = KVKEEP_OUTCOME_INIT;
    check(kvkeep_prefill(attachment, anchors, &request, 0, &prompt, &outcome));
    printf("%s: restored %zu tokens, reused %zu, computed %zu\n", agent,
           (size_t)outcome.tokens_restored, (size_t)outcome.tokens_reused,
           (size_t)outcome.tokens_computed);

    struct llama_sampler *greedy = llama_sampler_init_greedy();
    llama_token token = tokens[prompt.token_count - 1];
    for (int i = 0; i <= REPLY_TOKENS; i++) {
        require(llama_decode(context, llama_batch_get_one(&token, 1)) == 0, "cannot decode");
        if (i < REPLY_TOKENS) reply[i] = token = llama_sampler_sample(greedy, context, -1);
    }
    llama_sampler_free(greedy);

    size_t start = prompt.token_count;
    check(kvkeep_share(attachment, anchors, &request, 0, start, start + REPLY_TOKENS));
    llama_memory_seq_rm(llama_get_memory(context), 0, -1, -1);
    prompt.token_count = prompt.segment_count = 0;
}

int main(int argc, char **argv) {
    require(argc >= 3, "usage: agents MODEL QUESTION...");
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model != NULL, "cannot load the model");
    vocab = llama_model_get_vocab(model);
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = MAX_TOKENS;
    params.n_threads = params.n_threads_batch = 1;
    context = llama_init_from_model(model, params);
    require(context != NULL, "cannot make a context");

    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_cache *cache;
    check(kvkeep_cache_new(&options, &cache));
    check(kvkeep_attach(cache, context, &attachment));
    const char *settings[] = {"kv-threshold=1", "kv-memory=1GiB"};
    check(kvkeep_anchors_new(settings, 2, &anchors));

    for (int i = 2; i < argc; i++) {
        llama_token draft[REPLY_TOKENS], review[REPLY_TOKENS];
        add_text(NULL, "You are a writer, and answer in one sentence.\nQuestion: ");
        add_text("question", argv[i]);
        add_text(NULL, "\nAnswer:");
        answer("writer", draft);

        add_text(NULL, "You are a critic, and say what is wrong with an answer.\nQuestion: ");
        add_text("question", argv[i]);
        add_text(NULL, "\nThe writer's answer:");
        add_tokens("draft", draft, REPLY_TOKENS);
        add_text(NULL, "\nReview:");
        answer("critic", review);
    }

    kvkeep_anchors_free(anchors);
    kvkeep_attachment_free(attachment);
    kvkeep_cache_free(cache);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
