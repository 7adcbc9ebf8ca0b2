// What the clients that check themselves have in common.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kvkeep.h"

#define CHECK(holds) check_at(__LINE__, holds, #holds)
#define OK(call) CHECK((call) == KVKEEP_OK)
#define FAILS(error, call) CHECK((call) == KVKEEP_ERROR_##error)

static inline void check_at(int line, int holds, const char *text) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\nlast error: %s\n", line, text, kvkeep_last_error());
        exit(1);
    }
}
