// The real paged_copy.cu, as kernels for the stand-in driver.

#include "simt.h"

#include <paged_copy.cu>

namespace {

// The two kernels flip different bits, so that a round trip does not hide the damage.
void flip_staged(const Launch& launch, const void* argument, uint8_t bit) {
    const Chunk& chunk = *static_cast<const Chunk*>(argument);
    for (unsigned index = 0; index < launch.grid.y; index++) {
        const Plane& plane = chunk.planes[index];
        for (size_t byte = 0; byte < chunk.rows * plane.row_bytes; byte++) plane.staged[byte] ^= bit;
    }
}

template <void (*kernel)(Chunk)>
void as_thread(const void* chunk) {
    kernel(*static_cast<const Chunk*>(chunk));
}

void gather(const Launch& launch, const void* chunk) {
    run_grid(launch, as_thread<paged_gather>, chunk);
    if (launch.corrupt) flip_staged(launch, chunk, 0x80);
}

void scatter(const Launch& launch, const void* chunk) {
    if (launch.corrupt) flip_staged(launch, chunk, 0x08);
    run_grid(launch, as_thread<paged_scatter>, chunk);
}

}  // namespace

extern "C" const Kernel stand_in_paged_gather = {sizeof(Chunk), THREADS, gather};
extern "C" const Kernel stand_in_paged_scatter = {sizeof(Chunk), THREADS, scatter};
