// What programs that were built against the first release count on. Never change a line; only add.
// It is compiled as C99 and as C++, and prints the library's version.
#include "check.h"

#define LIES(type, field, offset, bytes) \
    CHECK(offsetof(type, field) == offset && sizeof(((type *)0)->field) == bytes)
#define NUMBER(name, number) \
    CHECK(KVKEEP_ERROR_##name == number && strcmp(kvkeep_result_message(number), unknown) != 0)
// The assignment checks the function's type, and the linker that it is exported.
#define HAS(result, name, ...) \
    { result (*volatile function)(__VA_ARGS__) = name; CHECK(function != 0); }

typedef kvkeep_attachment *A;
typedef kvkeep_planes *P;
typedef const kvkeep_request *R;
typedef const kvkeep_anchors *N;

static void functions(void) {
    HAS(const char *, kvkeep_version, void)
    HAS(uint32_t, kvkeep_api_version, void)
    HAS(const char *, kvkeep_result_message, int32_t)
    HAS(const char *, kvkeep_last_error, void)
    HAS(int32_t, kvkeep_cache_new, const kvkeep_options *, kvkeep_cache **)
    HAS(void, kvkeep_cache_free, kvkeep_cache *)
    HAS(int32_t, kvkeep_cache_stats, const kvkeep_cache *, kvkeep_stats *)
    HAS(int32_t, kvkeep_attach, const kvkeep_cache *, struct llama_context *, A *)
    HAS(void, kvkeep_attachment_free, A)
    HAS(int32_t, kvkeep_restore, A, R, int32_t, const int32_t *, size_t, size_t *)
    HAS(int32_t, kvkeep_store, A, R, int32_t, size_t *)
    HAS(int32_t, kvkeep_lookup, A, R, const int32_t *, size_t, size_t *)
    HAS(int32_t, kvkeep_prefetch, A, R, const int32_t *, size_t)
    HAS(int32_t, kvkeep_pin, A, R, const int32_t *, size_t)
    HAS(int32_t, kvkeep_unpin, A, R, const int32_t *, size_t)
    HAS(int32_t, kvkeep_flush, A)
    HAS(int32_t, kvkeep_defragment, A, size_t *)
    HAS(struct llama_context *, kvkeep_synchronized_context, void)
    HAS(int32_t, kvkeep_anchors_new, const char *const *, size_t, kvkeep_anchors **)
    HAS(void, kvkeep_anchors_free, kvkeep_anchors *)
    HAS(int32_t, kvkeep_anchors_flush, N)
    HAS(int32_t, kvkeep_prefill, A, N, R, int32_t, const kvkeep_prompt *, kvkeep_outcome *)
    HAS(int32_t, kvkeep_share, A, N, R, int32_t, size_t, size_t)
    HAS(int32_t, kvkeep_planes_new, const kvkeep_plane *, size_t, int32_t, P *)
    HAS(void, kvkeep_planes_free, P)
    HAS(int32_t, kvkeep_planes_token_size, const kvkeep_planes *, size_t *)
    HAS(int32_t, kvkeep_planes_gather, P, const uint32_t *, size_t, void *, size_t)
    HAS(int32_t, kvkeep_planes_scatter, P, const uint32_t *, size_t, const void *, size_t, size_t,
        int32_t)
    HAS(int32_t, kvkeep_planes_rope, P, const uint32_t *, size_t, int32_t)
    HAS(int32_t, kvkeep_planes_move, P, const uint32_t *, const uint32_t *, size_t)
}

static void structs(void) {
    kvkeep_options options = KVKEEP_OPTIONS_INIT;
    kvkeep_request request = KVKEEP_REQUEST_INIT;
    kvkeep_stats stats = KVKEEP_STATS_INIT;
    kvkeep_plane plane = KVKEEP_PLANE_INIT;
    CHECK(options.size == sizeof options && request.size == sizeof request);
    CHECK(stats.size == sizeof stats && plane.size == sizeof plane);
    LIES(kvkeep_options, dir, 8, 8);
    LIES(kvkeep_options, settings, 16, 8);
    LIES(kvkeep_options, setting_count, 24, 8);
    LIES(kvkeep_request, salt, 8, 8);
    LIES(kvkeep_request, salt_size, 16, 8);
    LIES(kvkeep_stats, tokens_restored, 8, 8);
    LIES(kvkeep_stats, tokens_computed, 16, 8);
    LIES(kvkeep_stats, hits, 24, 8);
    LIES(kvkeep_stats, disk_bytes, 32, 8);
    LIES(kvkeep_stats, blocks, 40, 8);
    LIES(kvkeep_stats, checkpoints, 48, 8);
    LIES(kvkeep_stats, tokens_shifted, 56, 8);
    LIES(kvkeep_plane, data, 8, 8);
    LIES(kvkeep_plane, cell_count, 16, 8);
    LIES(kvkeep_plane, row_size, 24, 8);
    LIES(kvkeep_plane, element_type, 32, 4);
    LIES(kvkeep_plane, flags, 36, 4);
    LIES(kvkeep_plane, transposed_cells, 40, 8);
    LIES(kvkeep_plane, rope_frequencies, 48, 8);
    LIES(kvkeep_plane, rope_pairs, 56, 8);
    LIES(kvkeep_plane, head_size, 64, 8);
    LIES(kvkeep_plane, rope_offset, 72, 8);
    LIES(kvkeep_plane, hadamard_size, 80, 8);
}

static void structs_of_anchors(void) {
    kvkeep_segment segment = KVKEEP_SEGMENT_INIT;
    kvkeep_prompt prompt = KVKEEP_PROMPT_INIT;
    kvkeep_outcome outcome = KVKEEP_OUTCOME_INIT;
    CHECK(segment.size == sizeof segment && prompt.size == sizeof prompt);
    CHECK(outcome.size == sizeof outcome);
    LIES(kvkeep_segment, start, 8, 8);
    LIES(kvkeep_segment, end, 16, 8);
    LIES(kvkeep_segment, placeholder, 24, 8);
    LIES(kvkeep_prompt, tokens, 8, 8);
    LIES(kvkeep_prompt, token_count, 16, 8);
    LIES(kvkeep_prompt, segments, 24, 8);
    LIES(kvkeep_prompt, segment_count, 32, 8);
    LIES(kvkeep_prompt, flags, 40, 8);
    LIES(kvkeep_outcome, path, 8, 8);
    LIES(kvkeep_outcome, tokens_restored, 16, 8);
    LIES(kvkeep_outcome, tokens_reused, 24, 8);
    LIES(kvkeep_outcome, tokens_computed, 32, 8);
    LIES(kvkeep_outcome, compare_nanoseconds, 40, 8);
    LIES(kvkeep_outcome, kept_bytes, 48, 8);
}

static void numbers(void) {
    const char *unknown = kvkeep_result_message(-1);
    CHECK(KVKEEP_OK == 0 && KVKEEP_HOST == -1);
    CHECK(KVKEEP_TYPE_BYTES == 0 && KVKEEP_TYPE_F16 == 1 && KVKEEP_TYPE_BF16 == 2);
    CHECK(KVKEEP_TYPE_F32 == 3 && KVKEEP_TYPE_Q8_0 == 4);
    CHECK(KVKEEP_PLANE_QUANTIZE == 1 && KVKEEP_PLANE_NEOX == 2);
    CHECK(KVKEEP_PROMPT_ROTATE_ONLY == 1 && KVKEEP_PATH_DENSE == 1 && KVKEEP_PATH_REUSE == 2);
    NUMBER(NULL_ARGUMENT, 1);
    NUMBER(STRUCT_SIZE, 2);
    NUMBER(INVALID_ARGUMENT, 3);
    NUMBER(STORAGE, 4);
    NUMBER(NOT_HOOKED, 5);
    NUMBER(UNSUPPORTED, 6);
    NUMBER(ALREADY_ATTACHED, 7);
    NUMBER(CONTEXT_FREED, 8);
    NUMBER(BUSY, 9);
    NUMBER(UNKNOWN_SEQUENCE, 10);
    NUMBER(UNKNOWN_TOKEN, 11);
    NUMBER(MISMATCH, 12);
    NUMBER(CONTEXT_FULL, 13);
    NUMBER(DEVICE, 14);
    NUMBER(INTERNAL, 15);
    NUMBER(OVER_BUDGET, 16);
    NUMBER(DECODE, 17);
}

int main(void) {
    functions();
    structs();
    structs_of_anchors();
    numbers();
    CHECK(kvkeep_api_version() == KVKEEP_API_VERSION);
    puts(kvkeep_version());
    return 0;
}
