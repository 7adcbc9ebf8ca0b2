// Streams and copies. Work runs as late as CUDA allows, when its stream is waited for, so that
// using a buffer too early gives wrong bytes every time.

#include <string.h>

#include <set>
#include <vector>

#include "driver.h"

struct Stream {
    Context* context;
    std::vector<std::function<void()>> queued;
};

namespace {

constexpr unsigned NON_BLOCKING = 1;

// Never destroyed, as a thread may still call while the process exits.
auto& streams = *new std::set<Stream*>;

void finish(Stream* stream) {
    if (stream->queued.empty()) return;
    set_accessible(stream->context->device, true);
    for (const auto& work : stream->queued) work();
    set_accessible(stream->context->device, false);
    stream->queued.clear();
}

CUresult copy(Stream* stream, void* to, const void* from, size_t bytes, const void* on_device) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(is_device_memory(current_context()->device, reinterpret_cast<uintptr_t>(on_device), bytes), INVALID_VALUE);
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

}  // namespace

CUresult enqueue(Stream* stream, std::function<void()> work) {
    REQUIRE(streams.count(stream), INVALID_HANDLE);
    REQUIRE(stream->context == current_context(), INVALID_CONTEXT);
    stream->queued.push_back(std::move(work));
    return CUDA_SUCCESS;
}

void finish_all_streams() {
    for (Stream* stream : streams) finish(stream);
}

ENTRY cuStreamCreate(Stream** stream, unsigned flags) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(flags == NON_BLOCKING, NOT_SUPPORTED);
    *stream = new Stream{current_context(), {}};
    streams.insert(*stream);
    return CUDA_SUCCESS;
}

ENTRY cuStreamSynchronize(Stream* stream) {
    Lock lock(driver_mutex);
    REQUIRE(streams.count(stream), INVALID_HANDLE);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    finish(stream);
    return CUDA_SUCCESS;
}

ENTRY cuStreamDestroy_v2(Stream* stream) {
    Lock lock(driver_mutex);
    REQUIRE(streams.erase(stream), INVALID_HANDLE);
    finish(stream);
    delete stream;
    return CUDA_SUCCESS;
}

ENTRY cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy(stream, to, from, bytes, to);
}

ENTRY cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy(stream, to, from, bytes, to);
}

ENTRY cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy(stream, to, from, bytes, from);
}
