// Shows ThreadSanitizer that the last drop of a Rust `Arc` comes after all the others.
//
// `Arc` orders it with a fence, which the sanitizer ignores. Whatever a thread did with the value
// would then seem to race with its destructor, and with the next user of memory that it gives up.
#include <stdint.h>

uint64_t __tsan_atomic64_fetch_sub(volatile uint64_t *count, uint64_t less, int order);
void __tsan_acquire(void *address);

uint64_t __wrap___tsan_atomic64_fetch_sub(volatile uint64_t *count, uint64_t less, int order) {
    uint64_t before = __tsan_atomic64_fetch_sub(count, less, order);
    if (before == 1 && order == __ATOMIC_RELEASE) __tsan_acquire((void *)count);
    return before;
}
