// kvkeep, a prefix cache for llama.cpp. cbindgen writes this file: see `make header`.
//
// Linking   libkvkeep defines some of llama.cpp's functions again, and must be loaded before the model.
// Results   A call that fails writes no output, and leaves every sequence holding what it held.
// Pointers  None may be NULL, unless its comment says so or it is an array of no elements. Only
//           handles and the memory of planes are kept beyond a call.
// Structs   Each begins with its size, and may grow at its end. Start from its KVKEEP_*_INIT, as
//           zero is every field's default. Old programs work with new libraries, and new programs
//           with old libraries while they set no newer field.
// Handles   A cache, its attachments and their contexts may be freed in any order. Nobody may be
//           using a handle while it is freed.
// Threads   Any thread may make any call, and any number may use a cache at once. A context takes one
//           call at a time, be it through its attachment or to llama.cpp. A call of ours that meets
//           another of ours, or a decode, returns KVKEEP_ERROR_BUSY at once. So do a callback's
//           calls, and those that meet on the same planes. Handles do not survive a fork.

#ifndef KVKEEP_H
#define KVKEEP_H

#include <stddef.h>
#include <stdint.h>

struct llama_context;

#define KVKEEP_OPTIONS_INIT {sizeof(kvkeep_options), NULL, NULL, 0}
#define KVKEEP_REQUEST_INIT {sizeof(kvkeep_request), NULL, 0}
#define KVKEEP_STATS_INIT {sizeof(kvkeep_stats), 0, 0, 0, 0, 0, 0, 0}
#define KVKEEP_SEGMENT_INIT {sizeof(kvkeep_segment), 0, 0, NULL}
#define KVKEEP_PROMPT_INIT {sizeof(kvkeep_prompt), NULL, 0, NULL, 0, 0}
#define KVKEEP_OUTCOME_INIT {sizeof(kvkeep_outcome), 0, 0, 0, 0, 0, 0}
#define KVKEEP_PLANE_INIT {sizeof(kvkeep_plane), NULL, 0, 0, 0, 0, 0, NULL, 0, 0, 0, 0}

// The number of additions that the API has had, counting the first. Nothing is ever taken away.
#define KVKEEP_API_VERSION 1

// Content gets its base with turned keys and no offsets. No anchor is read or made.
#define KVKEEP_PROMPT_ROTATE_ONLY 1

// Every row is exact.
#define KVKEEP_PATH_DENSE 1

// Some rows are approximate.
#define KVKEEP_PATH_REUSE 2

// In the place of a GPU's ordinal: host memory.
#define KVKEEP_HOST -1

// Rows of any type, which are only copied.
#define KVKEEP_TYPE_BYTES 0

// IEEE half precision.
#define KVKEEP_TYPE_F16 1

// The upper half of an f32.
#define KVKEEP_TYPE_BF16 2

// IEEE single precision.
#define KVKEEP_TYPE_F32 3

// ggml's q8_0: an f16 scale and 32 bytes for each 32 values.
#define KVKEEP_TYPE_Q8_0 4

// A payload has the plane's rows as q8_0. They must be floats, in multiples of 32.
#define KVKEEP_PLANE_QUANTIZE 1

// RoPE pairs each value of the first half with its like in the second, and not with the next.
#define KVKEEP_PLANE_NEOX 2

// KVCOMM's bases and anchors, and its worker threads. Any number of attachments and threads may use
// them at once. Only requests with the same model, namespace, salt and adapters share any.
typedef struct kvkeep_anchors kvkeep_anchors;

// A `llama_context` that is attached to a cache.
typedef struct kvkeep_attachment kvkeep_attachment;

// A cache: settings, a folder and pools. A process may open several, also on one folder.
typedef struct kvkeep_cache kvkeep_cache;

// The planes of a KV cache that belongs to the program. They need neither a cache nor llama.cpp.
//
// A *payload* holds rows outside of it, in pages of 64 tokens, of which the last may be shorter. A
// page has its rows of the first plane, then those of the second, and so on, never transposed.
typedef struct kvkeep_planes kvkeep_planes;

// `KVKEEP_OK`, or one of the `KVKEEP_ERROR_*` numbers. Later releases may add numbers.
typedef int32_t kvkeep_result;

// On whose behalf a call is made.
typedef struct kvkeep_request {
    // `sizeof(kvkeep_request)`.
    size_t size;
    // Any bytes that stand for a tenant. Requests with different salts share nothing. With NULL, a
    // request shares with all programs of its namespace that have no salt, such as llama-server.
    const void *salt;
    // The size of the salt, which is 0 only with NULL.
    size_t salt_size;
} kvkeep_request;

// Some tokens of a prompt: fixed text, or what fills a placeholder.
typedef struct kvkeep_segment {
    // `sizeof(kvkeep_segment)`.
    size_t size;
    // The index of its first token.
    size_t start;
    // The index behind its last.
    size_t end;
    // The placeholder's name in UTF-8, which is the same for all agents, or NULL for fixed text.
    const char *placeholder;
} kvkeep_segment;

// An agent's prompt. An agent is known by its fixed text and the names of its placeholders.
typedef struct kvkeep_prompt {
    // `sizeof(kvkeep_prompt)`.
    size_t size;
    // All its tokens.
    const int32_t *tokens;
    // How many there are.
    size_t token_count;
    // Each token is in exactly one of these, and none is empty.
    const struct kvkeep_segment *segments;
    // How many there are.
    size_t segment_count;
    // Any `KVKEEP_PROMPT_*`, combined with `|`.
    uint64_t flags;
} kvkeep_prompt;

// What a prefill has done. The three counts add up to all of the prompt's tokens but the last.
typedef struct kvkeep_outcome {
    // `sizeof(kvkeep_outcome)`, set by the caller.
    size_t size;
    // A `KVKEEP_PATH_*`.
    uint64_t path;
    // Tokens whose rows came from the cache.
    uint64_t tokens_restored;
    // Tokens whose rows are approximate.
    uint64_t tokens_reused;
    // Tokens that llama.cpp has computed.
    uint64_t tokens_computed;
    // The time that went into distances, weights and the entropy test.
    uint64_t compare_nanoseconds;
    // How much of "kv-memory" is taken.
    uint64_t kept_bytes;
} kvkeep_outcome;

// How a cache is opened. What it leaves out comes from the `KVKEEP_*` variables.
typedef struct kvkeep_options {
    // `sizeof(kvkeep_options)`.
    size_t size;
    // The cache folder, or NULL.
    const char *dir;
    // Options of `kvkeep run` without their dashes, such as "disk=20G" or "namespace=team".
    const char *const *settings;
    // How many there are.
    size_t setting_count;
} kvkeep_options;

// What a cache's folder holds, and what all processes have done with it, as in `kvkeep stats`.
typedef struct kvkeep_stats {
    // `sizeof(kvkeep_stats)`, set by the caller.
    size_t size;
    // Prompt tokens that were restored.
    uint64_t tokens_restored;
    // Prompt tokens that were computed.
    uint64_t tokens_computed;
    // Prompts with at least one restored token.
    uint64_t hits;
    // The size of all blocks and checkpoints.
    uint64_t disk_bytes;
    // The number of blocks.
    uint64_t blocks;
    // The number of checkpoints.
    uint64_t checkpoints;
    // Prompt tokens that got approximate rows. They count neither as restored nor as computed.
    uint64_t tokens_shifted;
} kvkeep_stats;

// One layer's keys, or its values: a row for each cell.
typedef struct kvkeep_plane {
    // `sizeof(kvkeep_plane)`.
    size_t size;
    // Its `cell_count * row_size` bytes, in host memory or on the GPU.
    void *data;
    // How many cells it has.
    size_t cell_count;
    // The bytes in a row, up to 4 MiB.
    size_t row_size;
    // A `KVKEEP_TYPE_*`.
    uint32_t element_type;
    // Any `KVKEEP_PLANE_*`, combined with `|`.
    uint32_t flags;
    // 0 if row follows row. Otherwise the floats are transposed, in streams of this many cells:
    // each has the first value of all its cells, then the second, and so on.
    size_t transposed_cells;
    // For keys with RoPE: each pair's radians per position.
    const double *rope_frequencies;
    // How many pairs of a head turn. With 0, a shift leaves the plane alone.
    size_t rope_pairs;
    // The values in a head. A row is a series of heads.
    size_t head_size;
    // How many of them precede those that turn, as MLA's latent part does.
    size_t rope_offset;
    // The size of a Hadamard transform that was applied after RoPE, or 0.
    size_t hadamard_size;
} kvkeep_plane;

// Success.
#define KVKEEP_OK 0

// A pointer is NULL.
#define KVKEEP_ERROR_NULL_ARGUMENT 1

// A struct's `size` is too small or absurd, or the struct sets a field that this library lacks.
#define KVKEEP_ERROR_STRUCT_SIZE 2

// An argument or a setting has a value that is not allowed.
#define KVKEEP_ERROR_INVALID_ARGUMENT 3

// The cache folder cannot be used.
#define KVKEEP_ERROR_STORAGE 4

// The program's calls to llama.cpp do not pass through libkvkeep. The last error says what to do.
#define KVKEEP_ERROR_NOT_HOOKED 5

// This model, context or llama.cpp cannot be cached, or not under its present settings.
#define KVKEEP_ERROR_UNSUPPORTED 6

// The context has an attachment.
#define KVKEEP_ERROR_ALREADY_ATTACHED 7

// The attachment's context has been freed.
#define KVKEEP_ERROR_CONTEXT_FREED 8

// Another call is using the context or the planes. It may be tried again.
#define KVKEEP_ERROR_BUSY 9

// The context has no sequence of this number.
#define KVKEEP_ERROR_UNKNOWN_SEQUENCE 10

// A token is not in the model's vocabulary.
#define KVKEEP_ERROR_UNKNOWN_TOKEN 11

// The sequence holds other tokens, rows of unknown origin, or those of another salt.
#define KVKEEP_ERROR_MISMATCH 12

// The context is too small, or has too few free cells.
#define KVKEEP_ERROR_CONTEXT_FULL 13

// There is no such GPU, or its driver has failed.
#define KVKEEP_ERROR_DEVICE 14

// A bug in kvkeep. Please report it.
#define KVKEEP_ERROR_INTERNAL 15

// All pins together would take more than half of the largest budget, or there are too many.
#define KVKEEP_ERROR_OVER_BUDGET 16

// llama.cpp has failed to decode a prompt, or the program has aborted that.
#define KVKEEP_ERROR_DECODE 17

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's release, such as "0.1.0". The string is static.
const char *kvkeep_version(void);

// The `KVKEEP_API_VERSION` that the library was built with.
uint32_t kvkeep_api_version(void);

// Makes an empty set of anchors. Each setting is NAME=VALUE, and stands before its variable, such
// as `KVKEEP_KV_THRESHOLD`.
//
//     kv-threshold=0.3       From 0 to 1. The higher, the more content is shared.
//     kv-max-anchor-num=20   The most anchors of one placeholder.
//     kv-window-size=5       The least used among this many oldest anchors is dropped.
//     kv-thread-workers=4    By default no more than there are cores.
//     kv-worker-timeout=30s  If they take longer, a prefill is dense.
//     kv-memory=4GiB         For all rows together. By default at most an eighth of the RAM.
//     kv-store-type=native   Or q8_0, which takes about half of f16's memory.
kvkeep_result kvkeep_anchors_new(const char *const *settings,
                                 size_t setting_count,
                                 struct kvkeep_anchors **anchors);

// Frees anchors and ends their workers, or does nothing with NULL.
void kvkeep_anchors_free(struct kvkeep_anchors *anchors);

// Waits for the work that earlier calls have left to the workers, as each prefill does anyway. It
// gives up with `KVKEEP_ERROR_BUSY` after "kv-worker-timeout".
kvkeep_result kvkeep_anchors_flush(const struct kvkeep_anchors *anchors);

// Gives an empty sequence the rows of all of a prompt's tokens but the last, which is left to get
// logits from. It restores what the cache has, estimates from anchors what it can, and decodes the
// rest. Where the model cannot shift, nothing is estimated.
//
// It stores the text before the first placeholder, and a placeholder that begins the prompt counts
// as such. Estimated rows, and all behind them, are never stored. The last batch's logits stay
// available, but a pointer to them must be fetched again.
kvkeep_result kvkeep_prefill(struct kvkeep_attachment *attachment,
                             const struct kvkeep_anchors *anchors,
                             const struct kvkeep_request *request,
                             int32_t sequence,
                             const struct kvkeep_prompt *prompt,
                             struct kvkeep_outcome *outcome);

// Makes a sequence's rows from `start` to before `end` the base of their tokens, unless those have
// one. Call it for a reply that other agents are going to read. A placeholder finds the base if it
// holds these tokens, or one more at their end.
//
// Content that nobody has shared is decoded by its first reader, whose rows become its base.
kvkeep_result kvkeep_share(struct kvkeep_attachment *attachment,
                           const struct kvkeep_anchors *anchors,
                           const struct kvkeep_request *request,
                           int32_t sequence,
                           size_t start,
                           size_t end);

// Attaches a context, which should still be empty. This examines it with a few trial decodes, so
// the logits of an earlier decode are gone.
//
// From here on the context restores and stores only on request, even if it turns out that it cannot
// be cached, or the attachment is freed. The program goes on calling llama.cpp as before.
kvkeep_result kvkeep_attach(const struct kvkeep_cache *cache,
                            struct llama_context *context,
                            struct kvkeep_attachment **attachment);

// Waits until all that was stored is written, and frees an attachment. It does nothing with NULL.
void kvkeep_attachment_free(struct kvkeep_attachment *attachment);

// Restores the longest cached start of a prompt into a sequence. `restored` is how many of its
// tokens the sequence then holds, and the position to decode from. A miss is no error.
//
// The last token is always left, to get logits from. On a hybrid, recurrent or sliding-window
// model the result ends at a checkpoint.
//
// It only appends. The sequence must be empty, or hold a start of the prompt, without its last
// token, that no other salt was used for. The last batch's logits stay available, but a pointer to
// them must be fetched again.
kvkeep_result kvkeep_restore(struct kvkeep_attachment *attachment,
                             const struct kvkeep_request *request,
                             int32_t sequence,
                             const int32_t *tokens,
                             size_t token_count,
                             size_t *restored);

// Stores what a sequence holds now, with its checkpoints. `stored` is the number of its tokens,
// up to the first row that is not exact, such as a shifted one. Fewer than 3 are not kept.
//
// The rows are written in the background, as far as the budgets allow. If the program removes them
// sooner, up to 512 MiB are copied aside first; call `kvkeep_flush` before removing more.
//
// From its first restore or store until it is emptied, a sequence takes no other salt.
kvkeep_result kvkeep_store(struct kvkeep_attachment *attachment,
                           const struct kvkeep_request *request,
                           int32_t sequence,
                           size_t *stored);

// Tells how many tokens `kvkeep_restore` would restore into an empty sequence now. It reads no rows.
kvkeep_result kvkeep_lookup(struct kvkeep_attachment *attachment,
                            const struct kvkeep_request *request,
                            const int32_t *tokens,
                            size_t token_count,
                            size_t *found);

// Starts to bring a prompt's cached rows into the pools, or else into the system's page cache, and
// returns at once. Of more than 64 waiting prompts, the oldest is dropped.
kvkeep_result kvkeep_prefetch(struct kvkeep_attachment *attachment,
                              const struct kvkeep_request *request,
                              const int32_t *tokens,
                              size_t token_count);

// Keeps the rows and checkpoints of these tokens from being dropped or expiring, whether they are
// stored before or after. The pin lies in the folder: it holds for all processes, until it is undone.
kvkeep_result kvkeep_pin(struct kvkeep_attachment *attachment,
                         const struct kvkeep_request *request,
                         const int32_t *tokens,
                         size_t token_count);

// Undoes the pin of exactly these tokens, however often it was made. Without one it does nothing.
kvkeep_result kvkeep_unpin(struct kvkeep_attachment *attachment,
                           const struct kvkeep_request *request,
                           const int32_t *tokens,
                           size_t token_count);

// Defragments the context's cells and compacts the pools now, whatever the threshold is. `moved` is
// the number of cells that were moved. The last batch's logits stay.
kvkeep_result kvkeep_defragment(struct kvkeep_attachment *attachment, size_t *moved);

// Waits for all stores and prefetches, so that other processes find the rows. It gives up with
// `KVKEEP_ERROR_STORAGE` after 5 s without progress.
kvkeep_result kvkeep_flush(struct kvkeep_attachment *attachment);

// For bindings of llama.cpp that hide their pointer: the context that this thread has passed to
// `llama_synchronize` since it last called this, or NULL.
struct llama_context *kvkeep_synchronized_context(void);

// Opens a cache, and makes its folder if needed.
kvkeep_result kvkeep_cache_new(const struct kvkeep_options *options, struct kvkeep_cache **cache);

// Frees a cache, or does nothing with NULL. Its attachments go on working.
void kvkeep_cache_free(struct kvkeep_cache *cache);

// Reads the statistics, which takes a listing of the folder. They include an attachment's own work
// once `kvkeep_flush` has returned.
kvkeep_result kvkeep_cache_stats(const struct kvkeep_cache *cache, struct kvkeep_stats *stats);

// Describes planes, all in host memory or all on the CUDA device with this ordinal. Their memory
// must outlive the result.
//
// Each kernel checks its arguments before it writes a byte, and returns when it is done. On a GPU
// it uses the primary context and a stream of its own, so finish other work on the cells first.
kvkeep_result kvkeep_planes_new(const struct kvkeep_plane *list,
                                size_t plane_count,
                                int32_t device,
                                struct kvkeep_planes **planes);

// Frees the description, or does nothing with NULL.
void kvkeep_planes_free(struct kvkeep_planes *planes);

// Tells how many bytes of a payload one token takes.
kvkeep_result kvkeep_planes_token_size(const struct kvkeep_planes *planes, size_t *token_size);

// Copies cells to a payload with one row for each, and quantizes the planes that ask for it. The
// payload lies in host memory, or on the planes' GPU.
kvkeep_result kvkeep_planes_gather(struct kvkeep_planes *planes,
                                   const uint32_t *cells,
                                   size_t cell_count,
                                   void *payload,
                                   size_t payload_size);

// Copies a payload's rows, from `first_row` on, to distinct cells. In the same pass it dequantizes
// them, and turns keys to lie `shift` positions later.
kvkeep_result kvkeep_planes_scatter(struct kvkeep_planes *planes,
                                    const uint32_t *cells,
                                    size_t cell_count,
                                    const void *payload,
                                    size_t payload_size,
                                    size_t first_row,
                                    int32_t shift);

// Turns the keys in distinct cells to lie `shift` positions later.
kvkeep_result kvkeep_planes_rope(struct kvkeep_planes *planes,
                                 const uint32_t *cells,
                                 size_t cell_count,
                                 int32_t shift);

// Moves rows between cells, as if all at once: each `to[i]` gets what `from[i]` held before. No cell
// may be in one list twice, and there may be up to 524,288 moves.
kvkeep_result kvkeep_planes_move(struct kvkeep_planes *planes,
                                 const uint32_t *from,
                                 const uint32_t *to,
                                 size_t move_count);

// What a result means, for any number. The string is static.
const char *kvkeep_result_message(kvkeep_result result);

// What went wrong in this thread's last failed call, and what to do about it. It is "" if none has
// failed. The string lasts until the thread's next call fails, or the thread ends.
const char *kvkeep_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVKEEP_H */
