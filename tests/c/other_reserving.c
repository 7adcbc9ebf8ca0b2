// A preload that stands for a llama.cpp whose private methods do not do what a direct reservation expects.
// The calls of llama.cpp itself are left alone. OTHER_RESERVING chooses how a direct reservation goes wrong:
//
//     cells       Its first two cells are swapped.
//     positions   Its last cell gets another position.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define FIND_SLOT _ZNK14llama_kv_cache9find_slotERK12llama_ubatchb

typedef struct {
    uint32_t first_stream, last_stream;
    void *streams[3];
    uint32_t **cells[3];
} Slots;

typedef struct {
    uint32_t has_equal_sequences, count, others[4];
    int32_t *tokens, *arrays[];
} MicroBatch;

static bool is_chosen(const char *fault) {
    return strcmp(getenv("OTHER_RESERVING"), fault) == 0;
}

Slots FIND_SLOT(void *cache, MicroBatch *batch, bool is_contiguous) {
    Slots slots = ((__typeof__(&FIND_SLOT))dlsym(RTLD_NEXT, __func__))(cache, batch, is_contiguous);
    Dl_info caller;
    dladdr(__builtin_return_address(0), &caller);
    if (strstr(caller.dli_fname, "libllama") || !slots.cells[0] || batch->count < 2) return slots;
    uint32_t *cells = slots.cells[0][0], first = cells[0];
    if (is_chosen("cells")) cells[0] = cells[1], cells[1] = first;
    int32_t **positions = batch->arrays;
    while (!*positions) positions++;
    if (is_chosen("positions")) (*positions)[batch->count - 1]++;
    return slots;
}
