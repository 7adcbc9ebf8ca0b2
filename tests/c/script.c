// A program on llama.cpp's C API that knows nothing of kvkeep. It runs the calls that its standard
// input lists, and prints the status of each decode and some logits of each output.
//
//     script MODEL CELLS SEQUENCES [unified] [process] [callback] [embeddings] [non-causal]
//         [mrope] [ring] [flash] [sampler] [temperature=SCALE]
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "llama.h"

enum { BATCH = 512, STATES = 8, FIRST_WORD = 259, SHOWN = 8 };

static struct llama_context *ctx;
static bool reads_outputs = true;
static bool use_process, use_mrope;
static struct {
    uint8_t *bytes;
    size_t size;
} states[STATES];

static int number(void) {
    int value;
    if (scanf("%d", &value) != 1) exit(2);
    return value;
}

static void print_logits(int index) {
    const float *logits = llama_get_logits_ith(ctx, index);
    for (int i = 0; i < SHOWN; i++) printf(" %f", logits ? logits[FIRST_WORD + i] : NAN);
}

static int run(llama_batch batch) {
#ifdef HAS_PROCESS
    if (use_process && batch.pos) {
        struct llama_batch_ext *ext = llama_batch_ext_init(ctx);
        size_t width = llama_model_n_embd(llama_get_model(ctx));
        for (int i = 0; i < batch.n_tokens; i++) {
            int seq = batch.seq_id[i][0], index;
            if (batch.token && batch.token[i] >= 0) {
                index = llama_batch_ext_add_token(ext, seq, batch.token[i]);
            } else {
                struct llama_embd row = {batch.embd + i * width, 1, width};
                index = llama_batch_ext_add_embd(ext, seq, row);
            }
            for (int s = 1; s < batch.n_seq_id[i]; s++) {
                llama_batch_ext_add_seq(ext, index, batch.seq_id[i][s]);
            }
            llama_pos place[4] = {batch.pos[i]};
            for (int axis = 1; use_mrope && !batch.token && axis < 4; axis++) {
                place[axis] = batch.pos[axis * batch.n_tokens + i];
            }
            llama_batch_ext_set_pos(ext, index, place);
            llama_batch_ext_set_output_logits(ext, index, batch.logits[i]);
        }
        int status = llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, ext);
        llama_batch_ext_free(ext);
        return status;
    }
#endif
    return llama_decode(ctx, batch);
}

// COUNT, then for each token: a mask of sequences, the position, the token, and 1 for output.
// With a width, the token only seeds an embedding; in a mixed batch, only a negative one does.
static void decode(int width, bool mixed) {
    llama_batch batch = llama_batch_init(BATCH, width, 8);
    if (mixed) batch.token = malloc(BATCH * sizeof *batch.token);
    batch.n_tokens = number();
    for (int i = 0; i < batch.n_tokens; i++) {
        int mask = number();
        batch.n_seq_id[i] = 0;
        for (int seq = 0; seq < 8; seq++) {
            if (mask >> seq & 1) batch.seq_id[i][batch.n_seq_id[i]++] = seq;
        }
        batch.pos[i] = number();
        int token = number();
        if (batch.token) batch.token[i] = token;
        for (int j = 0; j < width; j++) batch.embd[i * width + j] = sinf(token * (j + 1));
        batch.logits[i] = number();
    }
    int status = run(batch);
    printf("%d", status);
    for (int i = 0; reads_outputs && status == 0 && i < batch.n_tokens; i++) {
        if (!batch.logits[i]) continue;
        print_logits(i);
        struct llama_sampler *greedy = llama_sampler_init_greedy();
        printf(" %f", llama_get_logits_ith(ctx, i)[llama_sampler_sample(greedy, ctx, i)]);
        llama_sampler_free(greedy);
    }
    puts("");
    llama_batch_free(batch);
}

// POSITION FIRST COUNT: some rows of an image in sequence 0, 16 wide and with M-RoPE's positions.
static void decode_image(void) {
    int position = number(), first = number(), count = number();
    int width = llama_model_n_embd(llama_get_model(ctx));
    llama_batch batch = llama_batch_init(4 * count, width, 1);
    batch.n_tokens = count;
    for (int i = 0, row = first; i < count; i++, row++) {
        llama_pos place[4] = {position, position + row / 16, position + row % 16, 0};
        for (int axis = 0; axis < 4; axis++) batch.pos[axis * count + i] = place[axis];
        for (int j = 0; j < width; j++) batch.embd[i * width + j] = sinf((row + 1) * (j + 1));
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = batch.logits[i] = 0;
    }
    printf("%d\n", run(batch));
    llama_batch_free(batch);
}

// COUNT tokens, in a batch that leaves all else to llama.cpp's defaults.
static void decode_bare(void) {
    llama_token tokens[BATCH];
    int count = number();
    for (int i = 0; i < count; i++) tokens[i] = number();
    printf("%d", run(llama_batch_get_one(tokens, count)));
    print_logits(-1);
    print_logits(count - 1);
    puts("");
}

// The state's number, and a sequence or -1 for the whole context.
static void save(void) {
    int id = number(), seq = number();
    size_t size = seq < 0 ? llama_state_get_size(ctx) : llama_state_seq_get_size(ctx, seq);
    uint8_t *bytes = states[id].bytes = realloc(states[id].bytes, size);
    states[id].size = seq < 0 ? llama_state_get_data(ctx, bytes, size)
                              : llama_state_seq_get_data(ctx, bytes, size, seq);
}

static void load(void) {
    int id = number(), seq = number();
    size_t size = seq < 0 ? llama_state_set_data(ctx, states[id].bytes, states[id].size)
                          : llama_state_seq_set_data(ctx, states[id].bytes, states[id].size, seq);
    printf("%d\n", size == 0);
}

// A control vector that a number seeds, or none for 0, with its first and last layer.
static void steer(int seed, int first, int last) {
    int width = llama_model_n_embd(llama_get_model(ctx));
    float values[2 * width];
    for (int i = 0; i < 2 * width; i++) values[i] = sinf(seed * (i + 1));
    llama_set_adapter_cvec(ctx, seed ? values : NULL, 2 * width, width, first, last);
}

// The scale of the adapter in the file that LORA_FILE names.
static void adapt(float scale) {
    static struct llama_adapter_lora *lora;
    if (!lora) lora = llama_adapter_lora_init((void *)llama_get_model(ctx), getenv("LORA_FILE"));
    llama_set_adapters_lora(ctx, &lora, 1, &scale);
}

// The same for the part of a sequence that cannot be rolled back, with these flags.
static void save_part(void) {
    int id = number(), seq = number(), flags = number();
    size_t size = llama_state_seq_get_size_ext(ctx, seq, flags);
    states[id].bytes = realloc(states[id].bytes, size);
    states[id].size = llama_state_seq_get_data_ext(ctx, states[id].bytes, size, seq, flags);
}

static void load_part(void) {
    int id = number(), seq = number(), flags = number();
    size_t size = llama_state_seq_set_data_ext(ctx, states[id].bytes, states[id].size, seq, flags);
    printf("%d\n", size == 0);
}

// The last output of the last batch, once more.
static void look_again(void) {
    struct llama_sampler *greedy = llama_sampler_init_greedy();
    printf("0 %f", llama_get_logits_ith(ctx, -1)[llama_sampler_sample(greedy, ctx, -1)]);
    llama_sampler_free(greedy);
    printf(" %f\n", llama_get_logits(ctx)[FIRST_WORD]);
}

static void edit(const char *call) {
    llama_memory_t memory = llama_get_memory(ctx);
    int a = number(), b = number(), c = number(), d = number();
    if (!strcmp(call, "rm")) llama_memory_seq_rm(memory, a, b, c);
    else if (!strcmp(call, "cp")) llama_memory_seq_cp(memory, a, b, c, d);
    else if (!strcmp(call, "add")) llama_memory_seq_add(memory, a, b, c, d);
    else if (!strcmp(call, "div")) llama_memory_seq_div(memory, a, b, c, d);
    else if (!strcmp(call, "last")) printf("0 %d\n", llama_memory_seq_pos_max(memory, a));
    else if (!strcmp(call, "keep")) llama_memory_seq_keep(memory, a);
    else if (!strcmp(call, "clear")) llama_memory_clear(memory, a);
    else if (!strcmp(call, "steer")) steer(a, b, c);
    else if (!strcmp(call, "lora")) adapt(a);
    else if (!strcmp(call, "causal")) llama_set_causal_attn(ctx, a);
    else exit(2);
}

// The parent only waits, and fails if the child does or hangs.
static void go_on_in_a_child(void) {
    int status;
    usleep(500000);
    fflush(stdout);
    if (fork() != 0) exit(wait(&status) < 0 || status != 0);
    alarm(60);
}

static bool look(struct ggml_tensor *tensor, bool ask, void *data) {
    (void)tensor, (void)data;
    return !ask;
}

// Sequence 0 draws its tokens inside the graph, and `sampled` prints the last.
static void add_sampler(struct llama_context_params *params) {
    static struct llama_sampler_seq_config config;
    config.sampler = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(config.sampler, llama_sampler_init_top_k(100));
    llama_sampler_chain_add(config.sampler, llama_sampler_init_dist(1));
    params->samplers = &config;
    params->n_samplers = 1;
}

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

int main(int argc, char **argv) {
    llama_log_set(quiet, NULL);
    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    struct llama_model_kv_override overrides[3] = {
        {LLAMA_KV_OVERRIDE_TYPE_FLOAT, "deepseek2.attention.temperature_scale", {0}},
        {LLAMA_KV_OVERRIDE_TYPE_INT, "deepseek2.attention.temperature_length", {16}},
    };
    if (sscanf(argv[argc - 1], "temperature=%lf", &overrides[0].val_f64) == 1) {
        model_params.kv_overrides = overrides;
    }
    struct llama_model *model = llama_model_load_from_file(argv[1], model_params);
    if (!model) return 2;

    // Rows of f32 without flash attention leave so little noise that any wrong row shows.
    struct llama_context_params params = llama_context_default_params();
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_threads = params.n_threads_batch = 1;
    params.n_batch = BATCH;
    params.n_ubatch = 96;
    params.n_ctx = atoi(argv[2]);
    params.n_seq_max = atoi(argv[3]);
    for (int i = 4; i < argc; i++) {
        params.kv_unified |= !strcmp(argv[i], "unified");
        params.embeddings |= !strcmp(argv[i], "embeddings");
        use_mrope |= !strcmp(argv[i], "mrope");
        params.swa_full &= strcmp(argv[i], "ring") != 0;
        use_process |= !strcmp(argv[i], "process");
        if (!strcmp(argv[i], "flash")) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        if (!strcmp(argv[i], "sampler")) add_sampler(&params);
        if (!strcmp(argv[i], "callback")) params.cb_eval = look;
        if (!strcmp(argv[i], "non-causal")) params.attention_type = LLAMA_ATTENTION_TYPE_NON_CAUSAL;
    }
    ctx = llama_init_from_model(model, params);
    if (!ctx) return 2;

    for (char call[16]; scanf("%15s", call) == 1;) {
        if (!strcmp(call, "decode")) decode(0, false);
        else if (!strcmp(call, "embed")) decode(llama_model_n_embd(model), false);
        else if (!strcmp(call, "mixed")) decode(llama_model_n_embd(model), true);
        else if (!strcmp(call, "image")) decode_image();
        else if (!strcmp(call, "bare")) decode_bare();
        else if (!strcmp(call, "save")) save();
        else if (!strcmp(call, "load")) load();
        else if (!strcmp(call, "save-part")) save_part();
        else if (!strcmp(call, "load-part")) load_part();
        else if (!strcmp(call, "quiet")) reads_outputs = false;
        else if (!strcmp(call, "again")) look_again();
        else if (!strcmp(call, "sampled")) printf("0 %d\n", llama_get_sampled_token_ith(ctx, -1));
        else if (!strcmp(call, "fork")) go_on_in_a_child();
        else if (!strcmp(call, "exit")) exit(0);
#ifdef MORE_CALLS
        else if (more_calls(call)) continue;
#endif
        else edit(call);
    }
    llama_free(ctx);
    llama_model_free(model);
    return 0;
}
