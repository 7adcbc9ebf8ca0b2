// What the stand-in driver and the library of kernels agree on.

#pragma once

#include <stddef.h>

struct dim3 {
    unsigned x, y, z;
};

struct Launch {
    dim3 grid, block;
    bool corrupt;
};

// A kernel NAME is exported as stand_in_NAME. Each of ours has one parameter.
struct Kernel {
    size_t argument_bytes;
    unsigned most_threads;
    void (*run)(const Launch& launch, const void* argument);
};
