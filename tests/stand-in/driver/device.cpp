// Devices, their primary contexts, and each thread's state.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <atomic>
#include <string>
#include <utility>

#include "driver.h"

namespace {

constexpr int CAPTURE_MODE_RELAXED = 2;
constexpr int MOST_PUSHES = 16;

Context contexts[DEVICES] = {{0, 0}, {1, 0}};
std::atomic<bool> initialized;

thread_local Context* stack[MOST_PUSHES];
thread_local int depth;
thread_local int capture_mode;

}  // namespace

std::mutex driver_mutex;

bool is_initialized() { return initialized; }

bool is_device(int device) { return device >= 0 && device < DEVICES; }

bool has_fault(const char* name) {
    const char* folder = getenv("STAND_IN_FAULTS");
    if (folder && access((std::string(folder) + "/" + name).c_str(), F_OK) == 0) return true;
    const char* fault = getenv("STAND_IN_FAULT");
    return fault && strcmp(fault, name) == 0;
}

Context* current_context() { return depth > 0 && stack[depth - 1]->retains > 0 ? stack[depth - 1] : nullptr; }

bool would_break_capture() { return has_fault("capture") && capture_mode != CAPTURE_MODE_RELAXED; }

ENTRY cuDriverGetVersion(int* version) {
    *version = has_fault("old") ? 11080 : 12090;
    return CUDA_SUCCESS;
}

ENTRY cuInit(unsigned) {
    initialized = true;
    return CUDA_SUCCESS;
}

#define NAME(error) \
    case error: *name = #error; return CUDA_SUCCESS

ENTRY cuGetErrorName(CUresult error, const char** name) {
    switch (error) {
        NAME(CUDA_SUCCESS);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_INVALID_DEVICE);
        NAME(CUDA_ERROR_INVALID_IMAGE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
        NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

ENTRY cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

ENTRY cuDeviceGetCount(int* count) {
    REQUIRE(initialized, NOT_INITIALIZED);
    *count = DEVICES;
    return CUDA_SUCCESS;
}

ENTRY cuDeviceGet(int* device, int ordinal) {
    REQUIRE(initialized, NOT_INITIALIZED);
    REQUIRE(is_device(ordinal), INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

ENTRY cuDeviceGetName(char* name, int bytes, int device) {
    REQUIRE(is_device(device), INVALID_DEVICE);
    snprintf(name, bytes, "stand-in GPU %d", device);
    return CUDA_SUCCESS;
}

ENTRY cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { INTEGRATED = 18, VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102 };
    REQUIRE(is_device(device), INVALID_DEVICE);
    REQUIRE(attribute == INTEGRATED || attribute == VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, NOT_SUPPORTED);
    *value = attribute == INTEGRATED ? has_fault("integrated") : !has_fault("no-vmm");
    return CUDA_SUCCESS;
}

ENTRY cuDevicePrimaryCtxRetain(Context** context, int device) {
    Lock lock(driver_mutex);
    REQUIRE(initialized, NOT_INITIALIZED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = &contexts[device];
    contexts[device].retains++;
    return CUDA_SUCCESS;
}

ENTRY cuDevicePrimaryCtxRelease_v2(int device) {
    Lock lock(driver_mutex);
    REQUIRE(is_device(device), INVALID_DEVICE);
    REQUIRE(contexts[device].retains > 0, INVALID_CONTEXT);
    contexts[device].retains--;
    return CUDA_SUCCESS;
}

ENTRY cuCtxPushCurrent_v2(Context* context) {
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(depth < MOST_PUSHES, INVALID_VALUE);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

ENTRY cuCtxPopCurrent_v2(Context** context) {
    REQUIRE(depth > 0, INVALID_CONTEXT);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

ENTRY cuCtxGetCurrent(Context** context) {
    *context = depth > 0 ? stack[depth - 1] : nullptr;
    return CUDA_SUCCESS;
}

ENTRY cuThreadExchangeStreamCaptureMode(int* mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}
