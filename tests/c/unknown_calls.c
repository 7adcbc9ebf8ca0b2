// script.c on the functions of newer_llama.c. Each call prints its result.
//
//     context, memory, harmless    call one on the context, its memory, and the context
//     looked-up                    calls the first through dlsym
//     batch POSITION               calls one on a batch of one token, and decodes that
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>

#include "newer_llama.h"

#define MORE_CALLS
static bool more_calls(const char *call);
#include "script.c"

static void call_on(mystery *function, void *object) {
    printf("0 %f\n", function(object, 1, 2.5f, 3, 4, 5, 6, 7));
}

static void decode_batch(void) {
    llama_pos position = number();
    struct llama_batch_ext *batch = llama_batch_ext_init(ctx);
    llama_batch_ext_add_token(batch, 0, FIRST_WORD);
    llama_batch_ext_set_pos(batch, 0, &position);
    call_on(llama_batch_ext_mystery, batch);
    printf("%d\n", llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch));
    llama_batch_ext_free(batch);
}

static bool more_calls(const char *call) {
    if (!strcmp(call, "context")) call_on(llama_set_mystery, ctx);
    else if (!strcmp(call, "memory")) call_on(llama_memory_mystery, llama_get_memory(ctx));
    else if (!strcmp(call, "harmless")) call_on(llama_mystery_of_no_consequence, ctx);
    else if (!strcmp(call, "looked-up")) call_on(dlsym(RTLD_DEFAULT, "llama_set_mystery"), ctx);
    else if (!strcmp(call, "batch")) decode_batch();
    else return false;
    return true;
}
