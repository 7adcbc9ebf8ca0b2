// A preload below kvkeep, under which partial states near position 600 are read with zeros for
// their tensors. The self-test misses that, so kvkeep stores wrong checkpoints with valid checksums.
#define _GNU_SOURCE
#include <string.h>

#include "llama.h"
#include "next.h"

static _Thread_local bool is_partial;

size_t llama_state_seq_get_data_ext(struct llama_context *ctx, uint8_t *state, size_t size,
                                    llama_seq_id seq, llama_state_seq_flags flags) {
    llama_pos last = NEXT(llama_memory_seq_pos_max)(NEXT(llama_get_memory)(ctx), seq);
    is_partial = flags == LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY && last > 580 && last < 620;
    size = NEXT(llama_state_seq_get_data_ext)(ctx, state, size, seq, flags);
    is_partial = false;
    return size;
}

void ggml_backend_tensor_get(const struct ggml_tensor *tensor, void *data, size_t offset, size_t size) {
    NEXT(ggml_backend_tensor_get)(tensor, data, offset, size);
    if (is_partial) memset(data, 0, size);
}
