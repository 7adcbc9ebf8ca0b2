// Reserved address space on a device, and the memory that is mapped into it.
//
// Unmapping does not wait for queued work, so work that still needs the memory crashes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <memory>

#include "driver.h"

namespace {

constexpr size_t GRANULARITY = 2 << 20;
constexpr int ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1, ACCESS_READ_WRITE = 3;

struct Location {
    int type;
    int device;
};

struct Properties {
    int type;
    int handle_types;
    Location location;
    void* win32;
    uint64_t flags;
};

struct Access {
    Location location;
    int flags;
};

size_t created[DEVICES];

// It counts as used while a handle or a mapping refers to it.
struct Physical {
    const int device;
    const size_t bytes;

    Physical(int device, size_t bytes) : device(device), bytes(bytes) { count(created[device] + bytes); }
    ~Physical() { count(created[device] - bytes); }

    void count(size_t now) {
        created[device] = now;
        const char* path = getenv("STAND_IN_MEMORY_LOG");
        FILE* log = path ? fopen(path, "ae") : nullptr;
        if (!log) return;
        fprintf(log, "%zu %zu\n", created[0], created[1]);
        fclose(log);
    }
};

struct Mapping {
    std::shared_ptr<Physical> memory;
    bool has_access;
};

// Never destroyed, as a thread may still call while the process exits.
auto& reservations = *new std::map<uintptr_t, size_t>;
auto& mappings = *new std::map<uintptr_t, Mapping>;
auto& handles = *new std::map<uint64_t, std::shared_ptr<Physical>>;
uint64_t last_handle;

bool is_whole(size_t bytes) { return bytes > 0 && bytes % GRANULARITY == 0; }

bool is_valid(const Properties& properties) {
    const auto& [type, handle_types, location, win32, flags] = properties;
    return type == ALLOCATION_PINNED && location.type == LOCATION_DEVICE && is_device(location.device) &&
           !handle_types && !win32 && !flags;
}

void* replace(uintptr_t start, size_t bytes, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED : 0);
    return mmap(reinterpret_cast<void*>(start), bytes, protection, flags, -1, 0);
}

// The mapping that holds an address, or else the next one.
auto mapping_from(uintptr_t address) {
    const auto after = mappings.upper_bound(address);
    if (after == mappings.begin()) return after;
    const auto before = std::prev(after);
    return address - before->first < before->second.memory->bytes ? before : after;
}

bool has_mappings(uintptr_t start, size_t bytes) {
    const auto first = mapping_from(start);
    return first != mappings.end() && first->first < start + bytes;
}

// The mapping that is exactly this range, or null.
Mapping* whole_mapping(uintptr_t start, size_t bytes) {
    const auto found = mappings.find(start);
    return found != mappings.end() && found->second.memory->bytes == bytes ? &found->second : nullptr;
}

}  // namespace

size_t created_bytes(int device) { return created[device]; }

bool is_mapped(int device, uintptr_t start, size_t bytes) {
    const uintptr_t end = start + bytes;
    for (auto next = mapping_from(start); next != mappings.end() && next->first <= start; ++next) {
        const auto& [memory, has_access] = next->second;
        if (!has_access || memory->device != device) return false;
        start = next->first + memory->bytes;
        if (start >= end) return true;
    }
    return false;
}

void set_mappings_accessible(int device, bool accessible) {
    for (const auto& [start, mapping] : mappings) {
        if (!mapping.has_access || mapping.memory->device != device) continue;
        mprotect(reinterpret_cast<void*>(start), mapping.memory->bytes, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
    }
}

ENTRY cuMemGetAllocationGranularity(size_t* bytes, const Properties* properties, int) {
    REQUIRE(!has_fault("no-vmm"), NOT_SUPPORTED);
    REQUIRE(is_valid(*properties), INVALID_VALUE);
    *bytes = GRANULARITY;
    return CUDA_SUCCESS;
}

ENTRY cuMemAddressReserve(uintptr_t* address, size_t bytes, size_t alignment, uintptr_t hint, uint64_t flags) {
    Lock lock(driver_mutex);
    REQUIRE(!has_fault("no-vmm"), NOT_SUPPORTED);
    REQUIRE(is_whole(bytes) && (alignment == 0 || alignment == GRANULARITY) && !hint && !flags, INVALID_VALUE);
    // The rest of the mapping stays, as a guard.
    void* mapping = replace(0, bytes + 2 * GRANULARITY, PROT_NONE);
    REQUIRE(mapping != MAP_FAILED, OUT_OF_MEMORY);
    *address = (reinterpret_cast<uintptr_t>(mapping) / GRANULARITY + 1) * GRANULARITY;
    reservations[*address] = bytes;
    return CUDA_SUCCESS;
}

ENTRY cuMemAddressFree(uintptr_t address, size_t bytes) {
    Lock lock(driver_mutex);
    const auto found = reservations.find(address);
    REQUIRE(found != reservations.end() && found->second == bytes && !has_mappings(address, bytes), INVALID_VALUE);
    munmap(reinterpret_cast<void*>(address), bytes);
    reservations.erase(found);
    return CUDA_SUCCESS;
}

ENTRY cuMemCreate(uint64_t* handle, size_t bytes, const Properties* properties, uint64_t flags) {
    Lock lock(driver_mutex);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(is_whole(bytes) && is_valid(*properties) && !flags, INVALID_VALUE);
    REQUIRE(can_allocate(properties->location.device, bytes), OUT_OF_MEMORY);
    *handle = ++last_handle;
    handles[*handle] = std::make_shared<Physical>(properties->location.device, bytes);
    return CUDA_SUCCESS;
}

ENTRY cuMemRelease(uint64_t handle) {
    Lock lock(driver_mutex);
    REQUIRE(handles.erase(handle), INVALID_VALUE);
    return CUDA_SUCCESS;
}

ENTRY cuMemMap(uintptr_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    Lock lock(driver_mutex);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(handles.count(handle) && handles[handle]->bytes == bytes && !offset && !flags, INVALID_VALUE);
    const auto after = reservations.upper_bound(address);
    REQUIRE(after != reservations.begin(), INVALID_VALUE);
    const auto& [start, reserved] = *std::prev(after);
    REQUIRE(address % GRANULARITY == 0 && address + bytes <= start + reserved, INVALID_VALUE);
    REQUIRE(!has_mappings(address, bytes), INVALID_VALUE);
    void* memory = replace(address, bytes, PROT_READ | PROT_WRITE);
    REQUIRE(memory != MAP_FAILED, OUT_OF_MEMORY);
    memset(memory, 0xA5, bytes);  // New memory is not zeroed.
    mprotect(memory, bytes, PROT_NONE);
    mappings[address] = {handles[handle], false};
    return CUDA_SUCCESS;
}

ENTRY cuMemSetAccess(uintptr_t address, size_t bytes, const Access* access, size_t count) {
    Lock lock(driver_mutex);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    Mapping* mapping = whole_mapping(address, bytes);
    REQUIRE(mapping && count == 1 && access->flags == ACCESS_READ_WRITE, INVALID_VALUE);
    REQUIRE(access->location.type == LOCATION_DEVICE, INVALID_VALUE);
    REQUIRE(access->location.device == mapping->memory->device, INVALID_DEVICE);
    // It needs memory too, for page tables.
    REQUIRE(!has_fault("no-access"), OUT_OF_MEMORY);
    mapping->has_access = true;
    return CUDA_SUCCESS;
}

ENTRY cuMemUnmap(uintptr_t address, size_t bytes) {
    Lock lock(driver_mutex);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(whole_mapping(address, bytes), INVALID_VALUE);
    replace(address, bytes, PROT_NONE);
    mappings.erase(address);
    return CUDA_SUCCESS;
}
