// A preload that logs the first launch of a CUDA graph. It needs none of CUDA's headers.
#define _GNU_SOURCE
#include <stdio.h>

#include "next.h"

int cudaGraphLaunch(void *graph, void *stream) {
    static __typeof__(&cudaGraphLaunch) real;
    if (!real) {
        real = NEXT(cudaGraphLaunch);
        fputs("a CUDA graph was launched\n", stderr);
    }
    return real(graph, stream);
}
