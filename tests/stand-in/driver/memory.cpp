// Device, managed and pinned memory.
//
// Each allocation is a mapping between two guard pages. The rest of its last page is poisoned for
// AddressSanitizer, where that is loaded.

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "driver.h"

extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace {

enum class Kind {
    Device,
    Managed,
    Pinned,
    Adopted,  // The host's own memory, which the shim passes off as a device's.
};

struct Allocation {
    uintptr_t start;
    size_t bytes;
    Kind kind;
    int device;
};

// By start. Never destroyed, as a thread may still call while the process exits.
auto& allocations = *new std::map<uintptr_t, Allocation>;

constexpr size_t DEVICE_BYTES = size_t(16) << 30;

const size_t PAGE = sysconf(_SC_PAGESIZE);

size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

void protect(uintptr_t start, size_t bytes, bool accessible) {
    mprotect(reinterpret_cast<void*>(start), whole_pages(bytes), accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

const Allocation* find(uintptr_t address) {
    const auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation& found = std::prev(after)->second;
    return address - found.start < found.bytes ? &found : nullptr;
}

size_t free_bytes(int device) {
    if (has_fault("crowded")) return 0;
    size_t used = created_bytes(device);
    for (const auto& [start, allocation] : allocations) {
        if (allocation.kind == Kind::Device && allocation.device == device) used += allocation.bytes;
    }
    return DEVICE_BYTES - used;
}

CUresult allocate(uintptr_t* address, size_t bytes, Kind kind) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(can_allocate(current_context()->device, kind == Kind::Device ? bytes : 0), OUT_OF_MEMORY);
    void* mapping = mmap(nullptr, whole_pages(bytes) + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED, OUT_OF_MEMORY);

    char* start = static_cast<char*>(mapping) + PAGE;
    *address = reinterpret_cast<uintptr_t>(start);
    protect(*address, bytes, true);
    memset(start, 0xA5, bytes);  // New memory is not zeroed.
    protect(*address, bytes, kind != Kind::Device);
    if (__asan_poison_memory_region) __asan_poison_memory_region(start + bytes, whole_pages(bytes) - bytes);
    allocations[*address] = {*address, bytes, kind, current_context()->device};
    return CUDA_SUCCESS;
}

CUresult release(uintptr_t address, bool pinned) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(!would_break_capture(), STREAM_CAPTURE_UNSUPPORTED);
    const Allocation* found = find(address);
    REQUIRE(found && found->start == address && found->kind != Kind::Adopted, INVALID_VALUE);
    REQUIRE((found->kind == Kind::Pinned) == pinned, INVALID_VALUE);
    finish_all_streams();

    char* start = reinterpret_cast<char*>(address);
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(start, whole_pages(found->bytes));
    munmap(start - PAGE, whole_pages(found->bytes) + 2 * PAGE);
    allocations.erase(address);
    return CUDA_SUCCESS;
}

}  // namespace

bool can_allocate(int device, size_t bytes) { return !has_fault("oom") && bytes <= free_bytes(device); }

bool is_device_memory(int device, uintptr_t start, size_t bytes) {
    if (is_mapped(device, start, bytes)) return true;
    const Allocation* found = find(start);
    return found && found->kind != Kind::Pinned && found->device == device &&
           bytes <= found->bytes - (start - found->start);
}

void set_accessible(int device, bool accessible) {
    set_mappings_accessible(device, accessible);
    for (const auto& [start, allocation] : allocations) {
        if (allocation.kind == Kind::Device && allocation.device == device) protect(start, allocation.bytes, accessible);
    }
}

ENTRY cuMemGetInfo_v2(size_t* free, size_t* total) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    *free = free_bytes(current_context()->device);
    *total = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

ENTRY cuMemAlloc_v2(uintptr_t* address, size_t bytes) { return allocate(address, bytes, Kind::Device); }

ENTRY cuMemAllocManaged(uintptr_t* address, size_t bytes, unsigned) { return allocate(address, bytes, Kind::Managed); }

ENTRY cuMemHostAlloc(uintptr_t* address, size_t bytes, unsigned) { return allocate(address, bytes, Kind::Pinned); }

ENTRY cuMemFree_v2(uintptr_t address) { return release(address, false); }

ENTRY cuMemFreeHost(uintptr_t address) { return release(address, true); }

// As in the real driver, an unknown address is no error: it gets empty answers.
ENTRY cuPointerGetAttributes(unsigned count, const int* questions, void** answers, uintptr_t address) {
    enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9, RANGE_START_ADDR = 11 };
    enum { UNKNOWN = 0, HOST = 1, DEVICE = 2, NO_ORDINAL = -2 };
    Lock lock(driver_mutex);
    REQUIRE(is_initialized(), NOT_INITIALIZED);
    const Allocation* found = find(address);
    for (unsigned index = 0; index < count; index++) {
        int* number = static_cast<int*>(answers[index]);
        switch (questions[index]) {
            case MEMORY_TYPE: *number = !found ? UNKNOWN : found->kind == Kind::Pinned ? HOST : DEVICE; break;
            case IS_MANAGED: *number = found && found->kind == Kind::Managed; break;
            case DEVICE_ORDINAL: *number = found ? found->device : NO_ORDINAL; break;
            case RANGE_START_ADDR: *static_cast<uintptr_t*>(answers[index]) = found ? found->start : 0; break;
            default: return CUDA_ERROR_NOT_SUPPORTED;
        }
    }
    return CUDA_SUCCESS;
}

// For the shim: from now on this range counts as a device's, or as none's if there is no such
// device. What it overlaps must have been freed.
extern "C" void stand_in_adopt(uintptr_t start, size_t bytes, int device) {
    Lock lock(driver_mutex);
    if (const Allocation* stale = find(start)) allocations.erase(uintptr_t(stale->start));
    allocations.erase(allocations.lower_bound(start), allocations.lower_bound(start + bytes));
    if (is_device(device)) allocations[start] = {start, bytes, Kind::Adopted, device};
}
