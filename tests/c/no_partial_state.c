// A preload under which no memory has a partial state, so that a window looks like paged rows.
#define _GNU_SOURCE
#include "llama.h"
#include "next.h"

size_t llama_state_seq_get_size_ext(struct llama_context *ctx, llama_seq_id seq,
                                    llama_state_seq_flags flags) {
    if (flags & LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) return 0;
    return NEXT(llama_state_seq_get_size_ext)(ctx, seq, flags);
}
