// Functions that a later llama.cpp might add. Each returns a sum that needs all its arguments,
// some of which are passed on the stack.
#include "newer_llama.h"

#define DEFINE(name)                                                               \
    double name(void *object, int a, float b, int c, int d, int e, int f, int g) { \
        return (object != 0) + a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g;  \
    }

DEFINE(llama_set_mystery)
DEFINE(llama_memory_mystery)
DEFINE(llama_batch_ext_mystery)
DEFINE(llama_mystery_of_no_consequence)
