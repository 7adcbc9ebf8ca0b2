// KVCOMM on a real llama.cpp. It checks itself.
//
//     agents CASE MODEL SETTINGS [OPTION...]
#include <pthread.h>

#include "team.h"

enum { ESTIMATED = LENGTH - 1 - LEAD };

// Prints how far the logits are from the dense ones, with anchors and with rotation alone.
static void paths(Host *host) {
    Prompt prompt = shared_prompt(host, 0, 0);
    Logits dense = reference(host, &prompt);
    CHECK(prefill(host, 0, &prompt).tokens_computed == LENGTH - 1);
    CHECK(distance(answer(host, 0, &prompt), dense) == 0);

    for (prompt.flags = 0; prompt.flags <= KVKEEP_PROMPT_ROTATE_ONLY; prompt.flags++) {
        kvkeep_outcome done = prefill(host, 2, &prompt);
        CHECK(done.tokens_restored == LEAD && done.tokens_reused == ESTIMATED);
        printf("%f\n", distance(answer(host, 2, &prompt), dense));
    }
    // New content takes two anchors, and each agent its own offsets.
    CHECK(reused(host, shared_prompt(host, 0, 1)) == 0);
    prompt = shared_prompt(host, 0, 2);
    CHECK(prefill(host, 0, &prompt).tokens_reused == ESTIMATED);
    CHECK(isfinite(distance(answer(host, 0, &prompt), dense)));
    CHECK(reused(host, prompt_of(1, 2)) == 0);
}

// Shorter content moves all that follows it to positions that no anchor has had. The reply's last
// token was not shared.
static void moved(Host *host) {
    for (int sample = 0; sample < 2; sample++) reused(host, shared_prompt(host, 0, sample));
    Prompt prompt = {0};
    append(&prompt, NULL, 1000, LEAD);
    append(&prompt, "question", 2002, 9);
    append(&prompt, NULL, 3000, HEADING);
    append(&prompt, "reply", 4002, REPLY);
    append(&prompt, NULL, 5000, TAIL);
    share(host, &prompt, 1, 0);
    share(host, &prompt, 3, 1);
    CHECK(prefill(host, 0, &prompt).tokens_computed == 1);
    clear(host, 0);

    // No anchor is long enough for longer content.
    prompt.segments[1].end = prompt.segments[2].start += QUESTION;
    prompt.count = prompt.segments[2].end += QUESTION;
    prompt.segment_count = 3;
    share(host, &prompt, 1, 0);
    CHECK(reused(host, prompt) == 0);
}

static void dense(Host *host) {
    for (int round = 0; round < 3; round++) {
        Prompt prompt = shared_prompt(host, 0, 0);
        prompt.flags = round == 2;
        Logits expected = reference(host, &prompt);
        CHECK(prefill(host, 0, &prompt).tokens_reused == 0);
        CHECK(distance(answer(host, 0, &prompt), expected) < 0.05);
    }
}

// Nobody shares the question, and the first agent's reply is generated behind estimated rows.
static void pipeline(Host *host) {
    for (int sample = 0; sample < 4; sample++) {
        Prompt first = {0}, second = prompt_of(1, sample), third = {0};
        append(&first, NULL, 1000, LEAD);
        append(&first, "question", 2000 + sample, QUESTION);
        append(&first, NULL, 5000, TAIL);
        CHECK(prefill(host, 0, &first).tokens_computed == first.count - 1 - (sample ? LEAD : 0));
        append(&first, "reply", 4000 + sample, REPLY);
        feed(host, 0, &first, first.count);
        OK(kvkeep_share(host->attachment, host->anchors, &host->request, 0, first.count - REPLY, first.count));
        clear(host, 0);

        CHECK(prefill(host, 0, &second).tokens_reused == (sample < 2 ? 0 : ESTIMATED));
        append(&second, "review", 7000 + sample, REPLY);
        feed(host, 0, &second, second.count);
        OK(kvkeep_share(host->attachment, host->anchors, &host->request, 0, LENGTH, second.count));
        clear(host, 0);

        // New content between two known ones, and a placeholder at the very end.
        append(&third, NULL, 1002, LEAD);
        append(&third, "question", 2000 + sample, QUESTION);
        append(&third, "tool", 8000 + sample, 12);
        append(&third, "review", 7000 + sample, REPLY);
        CHECK(reused(host, third) == (sample < 2 ? 0 : QUESTION + REPLY - 1));
    }
}

static size_t store(Host *host, int seq) {
    size_t stored;
    OK(kvkeep_store(host->attachment, &host->request, seq, &stored));
    return stored;
}

static void purity(Host *host) {
    llama_memory_t memory = llama_get_memory(host->context);
    Prompt prompt = shared_prompt(host, 0, 0);
    reused(host, prompt);
    prompt.flags = KVKEEP_PROMPT_ROTATE_ONLY;
    CHECK(prefill(host, 0, &prompt).tokens_reused == ESTIMATED);
    append(&prompt, NULL, 9000, 80);
    feed(host, 0, &prompt, prompt.count - 1);
    CHECK(store(host, 0) == LEAD);
    size_t count;
    FAILS(MISMATCH, kvkeep_restore(host->attachment, &host->request, 0, prompt.tokens, prompt.count, &count));

    llama_memory_seq_cp(memory, 0, 1, -1, -1);
    CHECK(store(host, 1) == LEAD);
    clear(host, 1);
    size_t size = llama_state_seq_get_size(host->context, 0);
    uint8_t *state = malloc(size);
    CHECK(llama_state_seq_get_data(host->context, state, size, 0) == size);
    CHECK(llama_state_seq_set_data(host->context, state, size, 1) == size);
    CHECK(store(host, 1) == LEAD);
    clear(host, 1);
    free(state);
    const char *file = getenv("STATE_FILE");
    CHECK(llama_state_seq_save_file(host->context, file, 0, prompt.tokens, prompt.count - 1) > 0);
    CHECK(llama_state_seq_load_file(host->context, file, 1, prompt.tokens, MAX_TOKENS, &count) > 0);
    CHECK(store(host, 1) <= LEAD);

    // Neither the tiers nor the neighbours have more.
    OK(kvkeep_flush(host->attachment));
    OK(kvkeep_restore(host->attachment, &host->request, 2, prompt.tokens, prompt.count, &count));
    CHECK(count == LEAD);
    clear(host, 1);
    clear(host, 2);

    // A sequence that is cut back is exact again, and exact rows win over estimates.
    CHECK(llama_memory_seq_rm(memory, 0, LEAD, -1));
    feed(host, 0, &prompt, LEAD + 20);
    CHECK(store(host, 0) == LEAD + 20);
    clear(host, 0);
    prompt = prompt_of(0, 0);
    Logits expected = reference(host, &prompt);
    kvkeep_outcome done = prefill(host, 0, &prompt);
    CHECK(done.tokens_restored == LEAD + 20 && done.tokens_computed == 0);
    CHECK(distance(answer(host, 0, &prompt), expected) < 0.05);
}

// Rotation alone takes any base that it can see.
static size_t seen(Host *host) {
    Prompt prompt = prompt_of(0, 0);
    prompt.flags = KVKEEP_PROMPT_ROTATE_ONLY;
    return reused(host, prompt);
}

static void scopes(Host *host) {
    reused(host, shared_prompt(host, 0, 0));
    Host twin = open_host(NULL, host->anchors), stranger = open_host("namespace=b", host->anchors);
    CHECK(reused(&twin, prompt_of(0, 0)) == ESTIMATED);
    CHECK(seen(&stranger) == 0);
    for (int tenant = 0; tenant < 2; tenant++) {
        twin.request.salt = "ab" + tenant;
        twin.request.salt_size = 1;
        CHECK(seen(&twin) == 0);
        CHECK(reused(&twin, prompt_of(0, 0)) == 0);
    }
    Prompt prompt = prompt_of(0, 0);
    CHECK(prefill(&twin, 0, &prompt).tokens_reused == ESTIMATED);
    FAILS(MISMATCH, kvkeep_share(twin.attachment, host->anchors, &host->request, 0, 50, 60));

    struct llama_adapter_lora *lora = llama_adapter_lora_init(model, getenv("LORA_FILE"));
    float scale = 1;
    feed(host, 1, &prompt, 20);
    CHECK(llama_set_adapters_lora(host->context, &lora, 1, &scale) == 0);
    FAILS(MISMATCH, kvkeep_share(host->attachment, host->anchors, &host->request, 1, 5, 20));
    CHECK(seen(host) == 0);
    CHECK(llama_set_adapters_lora(host->context, NULL, 0, NULL) == 0);
    CHECK(seen(host) == ESTIMATED);
    close_host(&twin);
    close_host(&stranger);
}

// Each path runs out of cells at each of its steps. The neighbour's logits stay.
static void full(Host *host) {
    Prompt known = shared_prompt(host, 0, 0), unknown = shared_prompt(host, 1, 1), filler = {0};
    kvkeep_outcome done = KVKEEP_OUTCOME_INIT;
    append(&filler, NULL, 9000, 500);
    feed(host, 1, &filler, 500);
    for (int round = 0; round < 2; round++) {
        for (int room = 0; room < LENGTH - 1; room += 29) {
            filler.count = 768 - 500 - room;
            feed(host, 2, &filler, filler.count);
            Logits before = last_logits(host);
            FAILS(CONTEXT_FULL, try_prefill(host, 0, &known, &done));
            FAILS(CONTEXT_FULL, try_prefill(host, 0, &unknown, &done));
            CHECK(held(host, 0) == 0 && done.path == 0 && distance(last_logits(host), before) == 0);
            clear(host, 2);
        }
        CHECK(reused(host, known) == (round ? ESTIMATED : 0));
    }
}

// Prints the most bytes that were kept, and how many of the samples were reused.
static void budget(Host *host) {
    size_t most = 0, hits = 0;
    for (int sample = 0; sample < 12; sample++) {
        Prompt prompt = shared_prompt(host, 0, sample);
        kvkeep_outcome done = prefill(host, 0, &prompt);
        most = done.kept_bytes > most ? done.kept_bytes : most;
        hits += done.path == KVKEEP_PATH_REUSE;
        clear(host, 0);
    }
    printf("%zu %zu\n", most, hits);
}

static void *take_turns(void *host) {
    size_t hits = 0;
    for (int turn = 0; turn < 12; turn++) hits += reused(host, shared_prompt(host, turn % 2, turn / 2));
    CHECK(hits > 0);
    return NULL;
}

static void threads(Host *host) {
    Host twin = open_host(NULL, host->anchors);
    pthread_t thread;
    // Either has anchors before the other can take them away.
    for (int turn = 0; turn < 4; turn++) reused(host, shared_prompt(host, turn % 2, turn / 2));
    CHECK(pthread_create(&thread, NULL, take_turns, &twin) == 0);
    take_turns(host);
    CHECK(pthread_join(thread, NULL) == 0);
    close_host(&twin);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    struct { const char *name; void (*run)(Host *); } cases[] = {
        CASE(paths), CASE(moved), CASE(dense), CASE(pipeline), CASE(purity),
        CASE(scopes), CASE(full), CASE(budget), CASE(threads),
    }, *chosen = cases;
    while (strcmp(chosen->name, argv[1]) != 0) chosen++;
    load(argv[2], argc - 4, argv + 4);
    kvkeep_anchors *anchors;
    OK(new_anchors(argv[3], &anchors));
    Host host = open_host(NULL, anchors);
    if (getenv("TOUCH_WHEN_ATTACHED")) fclose(fopen(getenv("TOUCH_WHEN_ATTACHED"), "w"));
    chosen->run(&host);
    close_host(&host);
    kvkeep_anchors_free(anchors);
    llama_model_free(model);
    return 0;
}
