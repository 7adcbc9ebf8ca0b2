// A preload that stands for a llama.cpp whose states do not hold what we think its cells do.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "llama.h"

size_t llama_state_seq_get_data(struct llama_context *ctx, uint8_t *state, size_t size,
                                llama_seq_id seq) {
    __typeof__(&llama_state_seq_get_data) real = dlsym(RTLD_NEXT, "llama_state_seq_get_data");
    size_t written = real(ctx, state, size, seq);
    state[written - 1] ^= 1;
    return written;
}
