// Streams and copies. Work runs as late as CUDA allows, when its stream is waited for, so that
// using a buffer too early gives wrong bytes every time.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <set>
#include <utility>
#include <vector>

#include "driver.h"

struct Stream {
    Context* context;
    std::vector<std::function<void()>> queued;
};

// It stands for all that its stream has, as kvkeep queues nothing between recording and waiting.
struct Event {
    Stream* stream;
};

namespace {

constexpr unsigned NON_BLOCKING = 1, BLOCKING_SYNC = 1;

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
    REQUIRE(!leaves_a_registration(to, bytes) && !leaves_a_registration(from, bytes), INVALID_VALUE);
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

// STAND_IN_WAIT_LOG names a file that gets the thread's name and `how` for each wait that has work.
CUresult wait(Stream* stream, const char* how) {
    Lock lock(driver_mutex);
    REQUIRE(streams.count(stream), INVALID_HANDLE);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    const char* path = getenv("STAND_IN_WAIT_LOG");
    if (FILE* log = path && !stream->queued.empty() ? fopen(path, "a") : nullptr) {
        char thread[16] = "";
        pthread_getname_np(pthread_self(), thread, sizeof thread);
        fprintf(log, "%s %s\n", thread, how);
        fclose(log);
    }
    finish(stream);
    return CUDA_SUCCESS;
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

ENTRY cuStreamSynchronize(Stream* stream) { return wait(stream, "spins"); }

ENTRY cuEventCreate(Event** event, unsigned flags) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(flags & BLOCKING_SYNC, NOT_SUPPORTED);
    *event = new Event{};
    return CUDA_SUCCESS;
}

ENTRY cuEventRecord(Event* event, Stream* stream) {
    event->stream = stream;
    return CUDA_SUCCESS;
}

ENTRY cuEventSynchronize(Event* event) { return event->stream ? wait(std::exchange(event->stream, nullptr), "sleeps") : CUDA_SUCCESS; }

ENTRY cuEventDestroy_v2(Event* event) {
    REQUIRE(event, INVALID_HANDLE);
    delete event;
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
