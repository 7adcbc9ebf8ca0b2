// The calls that cust makes as the owner of a context. A guest must make none of them, as they
// change its host's context or wait for its host's work. So they fail unless STAND_IN_OWNER is set.

#include <stdlib.h>

#include "driver.h"

ENTRY cuCtxPushCurrent_v2(Context* context);
ENTRY cuCtxPopCurrent_v2(Context** context);
ENTRY cuMemHostAlloc(uintptr_t* address, size_t bytes, unsigned flags);
ENTRY cuStreamCreate(Stream** stream, unsigned flags);
ENTRY cuStreamDestroy_v2(Stream* stream);
ENTRY cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream);
ENTRY cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream);

namespace {

constexpr unsigned NON_BLOCKING = 1;

bool has_owner() { return getenv("STAND_IN_OWNER"); }

// Like the default stream, this waits for no stream that is non-blocking.
CUresult copy_now(decltype(cuMemcpyHtoDAsync_v2) queue, void* to, const void* from, size_t bytes) {
    REQUIRE(has_owner(), NOT_SUPPORTED);
    Stream* stream;
    if (const CUresult error = cuStreamCreate(&stream, NON_BLOCKING)) return error;
    const CUresult result = queue(to, from, bytes, stream);
    cuStreamDestroy_v2(stream);
    return result;
}

}  // namespace

ENTRY cuCtxSetCurrent(Context* context) {
    REQUIRE(has_owner(), NOT_SUPPORTED);
    Context* replaced;
    cuCtxPopCurrent_v2(&replaced);
    return context ? cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
}

ENTRY cuCtxSynchronize() {
    Lock lock(driver_mutex);
    REQUIRE(has_owner(), NOT_SUPPORTED);
    REQUIRE(current_context(), INVALID_CONTEXT);
    finish_all_streams();
    return CUDA_SUCCESS;
}

ENTRY cuMemAllocHost_v2(uintptr_t* address, size_t bytes) {
    REQUIRE(has_owner(), NOT_SUPPORTED);
    return cuMemHostAlloc(address, bytes, 0);
}

ENTRY cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
    return copy_now(cuMemcpyHtoDAsync_v2, to, from, bytes);
}

ENTRY cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
    return copy_now(cuMemcpyDtoHAsync_v2, to, from, bytes);
}
