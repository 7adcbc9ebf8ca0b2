// A preload that stands for a llama.cpp which enters kvkeep's own micro-batches into other cells
// than it is told, if OTHER_TABLE is set. Unlike llama.cpp's, those have no index of
// their sequences.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

#define APPLY_UBATCH _ZN14llama_kv_cache12apply_ubatchERKNS_9slot_infoERK12llama_ubatch

struct slot_info {
    uint32_t first_stream, last_stream;
    void *streams[3];
    uint32_t **cells;
};

struct ubatch {
    uint32_t equal_seqs, tokens, tokens_per_set, sets, sequences, axes;
    void *token_ids, *arrays[];
};

static int has_index(struct ubatch *batch) {
    void **positions = batch->arrays;
    while (!*positions) positions++;
    return positions[4] != NULL;
}

void APPLY_UBATCH(void *cache, struct slot_info *slots, struct ubatch *batch) {
    if (getenv("OTHER_TABLE") && batch->token_ids && !has_index(batch) && batch->tokens > 1) {
        uint32_t *cells = slots->cells[0], first = cells[0];
        cells[0] = cells[1];
        cells[1] = first;
    }
    ((__typeof__(&APPLY_UBATCH))dlsym(RTLD_NEXT, __func__))(cache, slots, batch);
}
