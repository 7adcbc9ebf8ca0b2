// A preload that makes llama-server one whose slots have their two counts of prompt tokens in the
// other order, as far as its JSON shows.
#define _GNU_SOURCE
#include <stdint.h>

#include "next.h"

struct json {
    uint64_t storage[4];
};

struct stats {
    uint64_t first, second, rest[7];
};

struct json _ZNK17server_slot_stats7to_jsonEv(const struct stats *stats) {
    struct stats swapped = *stats;
    swapped.first = stats->second;
    swapped.second = stats->first;
    return NEXT(_ZNK17server_slot_stats7to_jsonEv)(&swapped);
}
