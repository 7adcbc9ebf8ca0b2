// Runs the kernels on buffers of its own, and checks them against plain arithmetic.
//
//     kernels host|gpu
#include <dlfcn.h>
#include <math.h>

#include "check.h"

enum { CELLS = 96, HEAD = 32, VALUES = 2 * HEAD, ROWS = 70, PAGE = 64, SHIFT = 1000 };

// Keys row after row, and values transposed.
typedef struct {
    float keys[CELLS][VALUES], values[VALUES][CELLS];
} Rows;

static void *driver;
static int device = KVKEEP_HOST;
static Rows *cache, before, after;
static double frequencies[HEAD / 2];
static uint32_t cells[ROWS], others[ROWS];

#define CUDA(name, type, argument) CHECK(((int (*)(type))dlsym(driver, #name))(argument) == 0)

static void start_driver(void) {
    void *context;
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
    CUDA(cuInit, unsigned, 0);
    CHECK(((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0) == 0);
    CUDA(cuCtxSetCurrent, void *, context);
    device = 0;
}

static void *allocate(size_t size) {
    void *memory;
    if (!driver) return malloc(size);
    CHECK(((int (*)(void **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&memory, size) == 0);
    return memory;
}

static void release(void *memory) {
    if (driver) CUDA(cuMemFree_v2, void *, memory);
    else free(memory);
}

static void copy(const char *call, void *to, const void *from, size_t size) {
    if (driver) {
        CHECK(((int (*)(void *, const void *, size_t))dlsym(driver, call))(to, from, size) == 0);
        CHECK(((int (*)(void))dlsym(driver, "cuCtxSynchronize"))() == 0);
    } else {
        memcpy(to, from, size);
    }
}

static void describe(kvkeep_plane list[2], uint32_t flags) {
    kvkeep_plane plane = KVKEEP_PLANE_INIT;
    plane.cell_count = CELLS;
    plane.row_size = sizeof before.keys[0];
    plane.element_type = KVKEEP_TYPE_F32;
    plane.flags = flags;
    list[0] = list[1] = plane;
    list[0].data = cache->keys;
    list[0].rope_frequencies = frequencies;
    list[0].rope_pairs = HEAD / 2;
    list[0].head_size = HEAD;
    list[1].data = cache->values;
    list[1].transposed_cells = CELLS;
}

// Planes whose rows are those of `before`.
static kvkeep_planes *fresh_planes(uint32_t flags) {
    kvkeep_plane list[2];
    kvkeep_planes *planes;
    describe(list, flags);
    copy("cuMemcpyHtoD_v2", cache, &before, sizeof before);
    OK(kvkeep_planes_new(list, 2, device, &planes));
    return planes;
}

static double turned(const float *key, int index, int shift, uint32_t flags) {
    int place = index % HEAD, step = flags & KVKEEP_PLANE_NEOX ? HEAD / 2 : 1;
    int is_second = place / step % 2;
    double angle = shift * frequencies[step == 1 ? place / 2 : place % step];
    double partner = is_second ? key[index - step] : -key[index + step];
    return key[index] * cos(angle) + partner * sin(angle);
}

// Checks that each cell `to[i]` has what `from[i]` had, and no other changed. Frees the planes.
static void expect(kvkeep_planes *planes, const uint32_t *from, const uint32_t *to, int count,
                   int shift, uint32_t flags) {
    double tolerance = flags & KVKEEP_PLANE_QUANTIZE ? 0.01 : shift ? 1e-5 : 0;
    copy("cuMemcpyDtoH_v2", &after, cache, sizeof after);
    for (uint32_t cell = 0; cell < CELLS; cell++) {
        int move = 0;
        while (move < count && to[move] != cell) move++;
        int is_target = move < count, source = is_target ? from[move] : cell;
        for (int i = 0; i < VALUES; i++) {
            double key = turned(before.keys[source], i, is_target * shift, flags);
            CHECK(fabs(after.keys[cell][i] - key) <= is_target * tolerance);
            CHECK(fabs(after.values[i][cell] - before.values[i][source]) <= is_target * tolerance);
        }
    }
    kvkeep_planes_free(planes);
}

static void a_payload_has_pages(void) {
    static float payload[2 * ROWS][VALUES];
    kvkeep_planes *planes = fresh_planes(0);
    OK(kvkeep_planes_gather(planes, cells, ROWS, payload, sizeof payload));
    for (int row = 0; row < ROWS; row++) {
        int key = row < PAGE ? row : PAGE + row, value = key + (row < PAGE ? PAGE : ROWS - PAGE);
        for (int i = 0; i < VALUES; i++) {
            CHECK(payload[key][i] == before.keys[cells[row]][i]);
            CHECK(payload[value][i] == before.values[i][cells[row]]);
        }
    }
    OK(kvkeep_planes_scatter(planes, others, ROWS - 5, payload, sizeof payload, 5, 0));
    expect(planes, cells + 5, others, ROWS - 5, 0, 0);
}

// The payload lies where the planes do.
static void rows_go_out_and_back(uint32_t flags, int shift) {
    size_t size;
    kvkeep_planes *planes = fresh_planes(flags);
    OK(kvkeep_planes_token_size(planes, &size));
    CHECK(size == (flags & KVKEEP_PLANE_QUANTIZE ? 2 * VALUES / 32 * 34 : 2 * VALUES * 4));
    void *payload = allocate(size * ROWS);
    OK(kvkeep_planes_gather(planes, cells, ROWS, payload, size * ROWS));
    OK(kvkeep_planes_scatter(planes, others, ROWS, payload, size * ROWS, 0, shift));
    release(payload);
    expect(planes, cells, others, ROWS, shift, flags);
}

static void bad_calls_write_nothing(void) {
    static char payload[2 * sizeof before.keys[0] * 2];
    const uint32_t outside[] = {0, CELLS}, twice[] = {3, 3};
    kvkeep_planes *planes = fresh_planes(0), *none = NULL;
    FAILS(NULL_ARGUMENT, kvkeep_planes_rope(NULL, cells, 2, SHIFT));
    FAILS(NULL_ARGUMENT, kvkeep_planes_rope(planes, NULL, 2, SHIFT));
    FAILS(NULL_ARGUMENT, kvkeep_planes_scatter(planes, cells, 2, NULL, sizeof payload, 0, 0));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_rope(planes, outside, 2, SHIFT));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_move(planes, cells, twice, 2));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_move(planes, outside, cells, 2));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_gather(planes, cells, 3, payload, sizeof payload));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_scatter(planes, twice, 2, payload, sizeof payload, 0, 0));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_scatter(planes, cells, 2, payload, sizeof payload, 1, 0));
    FAILS(INVALID_ARGUMENT, kvkeep_planes_scatter(planes, cells, 1, payload, 777, 0, 0));

    kvkeep_plane list[2];
#define REFUSES(error, change) \
    describe(list, 0), change, FAILS(error, kvkeep_planes_new(list, 2, device, &none))
    REFUSES(STRUCT_SIZE, list[0].size = 8);
    REFUSES(STRUCT_SIZE, list[1].size += 8);
    REFUSES(NULL_ARGUMENT, list[1].data = NULL);
    REFUSES(NULL_ARGUMENT, list[0].rope_frequencies = NULL);
    REFUSES(INVALID_ARGUMENT, list[1].element_type = 99);
    REFUSES(INVALID_ARGUMENT, list[1].flags = 1 << 20);
    REFUSES(INVALID_ARGUMENT, list[1].transposed_cells = CELLS - 1);
    REFUSES(INVALID_ARGUMENT, list[1].data = list[0].data);
    REFUSES(INVALID_ARGUMENT, list[0].row_size = 0);
    REFUSES(INVALID_ARGUMENT, list[0].head_size = HEAD + 1);
    REFUSES(INVALID_ARGUMENT, list[0].cell_count = (size_t)-1);
    if (driver) REFUSES(INVALID_ARGUMENT, list[0].data = before.keys);
    FAILS(INVALID_ARGUMENT, kvkeep_planes_new(list, 0, device, &none));
    FAILS(DEVICE, kvkeep_planes_new(list, 2, 1000, &none));
    CHECK(none == NULL);
    expect(planes, NULL, NULL, 0, 0, 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (!strcmp(argv[1], "gpu")) start_driver();
    cache = allocate(sizeof *cache);
    for (int i = 0; i < CELLS * VALUES; i++) {
        before.keys[i / VALUES][i % VALUES] = sinf(i);
        before.values[i / CELLS][i % CELLS] = cosf(3 * i);
    }
    for (int i = 0; i < HEAD / 2; i++) frequencies[i] = pow(1e4, -2.0 * i / HEAD);
    for (int i = 0; i < ROWS; i++) cells[i] = i * 7 % CELLS, others[i] = (i * 11 + 5) % CELLS;

    a_payload_has_pages();
    for (uint32_t flags = 0; flags <= (KVKEEP_PLANE_QUANTIZE | KVKEEP_PLANE_NEOX); flags++) {
        rows_go_out_and_back(flags, 0);
        rows_go_out_and_back(flags, SHIFT);
    }
    kvkeep_planes *planes = fresh_planes(KVKEEP_PLANE_NEOX);
    OK(kvkeep_planes_rope(planes, cells, ROWS, -SHIFT));
    expect(planes, cells, cells, ROWS, -SHIFT, KVKEEP_PLANE_NEOX);
    OK(kvkeep_planes_move(planes = fresh_planes(0), cells, others, ROWS));
    expect(planes, cells, others, ROWS, 0, 0);
    bad_calls_write_nothing();
    release(cache);
    printf("the C API's kernels are right on the %s\n", argv[1]);
    return 0;
}
