// The real paged_copy.cu, for the stand-in driver, which can make it give wrong bytes.

#include "export.h"

namespace {
#include <paged_copy.cu>
}

namespace {

// The two directions flip different bits, so that a round trip does not hide the damage.
void flip_pages(const Launch& launch, const void* batch, uint8_t bit) {
    for (blockIdx.y = 0; launch.corrupt && blockIdx.y < launch.grid.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < launch.grid.x; blockIdx.x++) {
            const Tile tile(*static_cast<const Batch*>(batch));
            for (uint8_t* byte = tile.stored; byte < tile.in_page(tile.rows); byte++) *byte ^= bit;
        }
    }
}

template <void (*kernel)(Batch)>
void gather(const Launch& launch, const void* batch) {
    run_kernel<Batch, kernel>(launch, batch);
    flip_pages(launch, batch, 0x80);
}

template <void (*kernel)(Batch)>
void scatter(const Launch& launch, const void* batch) {
    flip_pages(launch, batch, 0x08);
    run_kernel<Batch, kernel>(launch, batch);
}

}  // namespace

#define EXPORT_AS(direction, name) extern "C" const Kernel stand_in_##name = {sizeof(Batch), THREADS, direction<name>};

EXPORT_AS(gather, paged_gather)
EXPORT_AS(gather, paged_gather_transposed)
EXPORT_AS(scatter, paged_scatter)
EXPORT_AS(scatter, paged_scatter_transposed)
