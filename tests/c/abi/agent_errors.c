// Each misuse of KVCOMM's calls gets its error, which names the cause, and changes nothing.
#include "team.h"

#define NAMES(text, call) (FAILS(INVALID_ARGUMENT, call), CHECK(strstr(kvkeep_last_error(), text) != NULL))

static void settings(void) {
    const char *wrong[] = {
        "kv-threshold=1.5",     "kv-threshold=-0.1",     "kv-threshold=nan",    "kv-max-anchor-num=0",
        "kv-max-anchor-num=1e9", "kv-window-size=0",     "kv-window-size=-1",   "kv-thread-workers=0",
        "kv-thread-workers=999", "kv-worker-timeout=0",  "kv-worker-timeout=-1", "kv-worker-timeout=1e30",
        "kv-memory=lots",       "kv-store-type=q4_0",    "kv-treshold=0.3",     "kv-threshold",
    };
    kvkeep_anchors *anchors = NULL;
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        char name[32];
        CHECK(sscanf(wrong[i], "%31[^=]", name) == 1);
        NAMES(name, new_anchors(wrong[i], &anchors));
    }
    setenv("KVKEEP_KV_THRESHOLD", "2", 1);
    NAMES("KVKEEP_KV_THRESHOLD", new_anchors("", &anchors));
    unsetenv("KVKEEP_KV_THRESHOLD");
    FAILS(NULL_ARGUMENT, kvkeep_anchors_new(NULL, 1, &anchors));
    FAILS(NULL_ARGUMENT, kvkeep_anchors_new(NULL, 0, NULL));
    CHECK(anchors == NULL);
    kvkeep_anchors_free(NULL);
}

static bool give_up(void *data) {
    return data != NULL;
}

int main(int argc, char **argv) {
    settings();
    load(argv[argc - 1], 0, NULL);
    kvkeep_anchors *anchors;
    OK(new_anchors("kv-threshold=0 kv-worker-timeout=2m kv-window-size=50", &anchors));
    Host host = open_host(NULL, anchors);
    kvkeep_outcome done = KVKEEP_OUTCOME_INIT;
    Prompt p;

#define WITH(change) (p = prompt_of(0, 0), change, try_prefill(&host, 0, &p, &done))
    NAMES("segment 2 (fixed text, tokens 110..115) overlaps segment 1 (\"question\", tokens 40..111)",
          WITH(p.segments[1].end++));
    NAMES("segment 1 (\"question\", tokens 40..40) is empty", WITH(p.segments[1].end = LEAD));
    NAMES("segment 1 (\"question\", tokens 40..3) ends before", WITH(p.segments[1].end = 3));
    NAMES("segment 4 (fixed text, tokens 145..152) ends behind", WITH(p.segments[4].end++));
    NAMES("segment 4", WITH(p.segments[4].end = SIZE_MAX));
    NAMES("tokens 109..110 before segment 2", WITH(p.segments[1].end--));
    NAMES("tokens 145..151 at the prompt's end", WITH(p.segment_count--));
    NAMES("tokens 0..151", WITH(p.segment_count = 0));
    NAMES("no tokens", WITH(p.count = 0));
    NAMES("segment 3 (\"\", tokens 115..145) has an empty name", WITH(p.segments[3].placeholder = ""));
    NAMES("UTF-8", WITH(p.segments[3].placeholder = "\xff"));
    NAMES("flags", WITH(p.flags = 2));
    NAMES("segments", WITH(p.segment_count = (size_t)-1));
    FAILS(STRUCT_SIZE, WITH(p.segments[0].size = 0));
    FAILS(STRUCT_SIZE, WITH(p.segments[2].size = 40));
    FAILS(UNKNOWN_TOKEN, WITH(p.tokens[LENGTH - 1] = 1 << 20));
    FAILS(STRUCT_SIZE, WITH(done.size = 8));
    done.size = sizeof done;
    FAILS(NULL_ARGUMENT, WITH(host.anchors = NULL));
    host.anchors = anchors;
    FAILS(NULL_ARGUMENT, try_prefill(&host, 0, &p, NULL));
    FAILS(NULL_ARGUMENT, kvkeep_prefill(host.attachment, anchors, &host.request, 0, NULL, &done));
    FAILS(UNKNOWN_SEQUENCE, try_prefill(&host, 3, &p, &done));
    llama_set_abort_callback(host.context, give_up, &host);
    FAILS(DECODE, try_prefill(&host, 0, &p, &done));
    llama_set_abort_callback(host.context, give_up, NULL);
    CHECK(held(&host, 0) == 0 && done.path == 0);

    // Segments may come in any order.
    kvkeep_segment first = p.segments[0];
    OK(WITH((p.segments[0] = p.segments[3], p.segments[3] = first)));
    FAILS(MISMATCH, try_prefill(&host, 0, &p, &done));
    NAMES("9..9", kvkeep_share(host.attachment, anchors, &host.request, 0, 9, 9));
    NAMES("9..151", kvkeep_share(host.attachment, anchors, &host.request, 0, 9, LENGTH));
    FAILS(UNKNOWN_SEQUENCE, kvkeep_share(host.attachment, anchors, &host.request, -1, 0, 9));
    FAILS(NULL_ARGUMENT, kvkeep_share(host.attachment, NULL, &host.request, 0, 0, 9));
    CHECK(held(&host, 0) == LENGTH - 1);

    // A prompt of one token has no rows.
    p = (Prompt){0};
    append(&p, "all", 1, 1);
    prefill(&host, 1, &p);

    // The anchors outlive the context, with work under way.
    OK(kvkeep_share(host.attachment, anchors, &host.request, 0, 1, LENGTH - 1));
    llama_free(host.context);
    FAILS(CONTEXT_FREED, try_prefill(&host, 0, &p, &done));
    kvkeep_attachment_free(host.attachment);
    kvkeep_anchors_free(anchors);
    llama_model_free(model);
    return 0;
}
