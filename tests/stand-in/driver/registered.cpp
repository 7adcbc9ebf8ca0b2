// The host's own memory, registered for DMA.

#include <map>

#include "driver.h"

namespace {

constexpr unsigned PORTABLE = 1;

// The end of each registration by its start. Never destroyed, as a thread may still call while the
// process exits.
auto& registrations = *new std::map<uintptr_t, uintptr_t>;

// The last registration that overlaps a range, or null.
const std::pair<const uintptr_t, uintptr_t>* overlapping(uintptr_t start, size_t bytes) {
    const auto after = registrations.lower_bound(start + bytes);
    return after != registrations.begin() && std::prev(after)->second > start ? &*std::prev(after) : nullptr;
}

}  // namespace

bool leaves_a_registration(const void* address, size_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(address);
    const auto* found = overlapping(start, bytes);
    return found && (start < found->first || start + bytes > found->second);
}

ENTRY cuMemHostRegister_v2(uintptr_t start, size_t bytes, unsigned flags) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(start && bytes > 0, INVALID_VALUE);
    REQUIRE(flags == PORTABLE, NOT_SUPPORTED);
    REQUIRE(!overlapping(start, bytes), HOST_MEMORY_ALREADY_REGISTERED);
    REQUIRE(!has_fault("oom") && !has_fault("no-pin"), OUT_OF_MEMORY);
    registrations[start] = start + bytes;
    return CUDA_SUCCESS;
}

ENTRY cuMemHostUnregister(uintptr_t start) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(registrations.erase(start), HOST_MEMORY_NOT_REGISTERED);
    return CUDA_SUCCESS;
}
