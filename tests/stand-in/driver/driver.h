// What the parts of the stand-in driver share.
//
// It exports only the calls that kvkeep may make and that tests need. The default stream and
// cuCtxSynchronize are refused (see owner.cpp), so code that would stall the host's work fails here.

#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>
#include <mutex>

enum CUresult {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_IMAGE = 200,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
};

#define ENTRY extern "C" CUresult
#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error

// Held by each call that touches shared state, and so while queued work runs.
using Lock = std::lock_guard<std::mutex>;
extern std::mutex driver_mutex;

struct Context {
    int device;
    int retains;
};

struct Stream;

// device.cpp
bool is_initialized();
bool has_fault(const char* name);
// The calling thread's context, or null.
Context* current_context();
// Whether allocating, freeing or waiting on this thread would break a graph capture.
bool would_break_capture();

// memory.cpp
bool is_device_memory(int device, uintptr_t start, size_t bytes);
// A device's memory can be touched only while its queued work runs.
void set_accessible(int device, bool accessible);

// stream.cpp
CUresult enqueue(Stream* stream, std::function<void()> work);
void finish_all_streams();
