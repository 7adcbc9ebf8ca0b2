// Runs a grid with one fiber for each thread of a block.
//
// A thread runs alone until it reaches a barrier or its end. No GPU's schedule is more lopsided, so
// a missing barrier shows every time.

#include "simt.h"

#include <stdio.h>
#include <stdlib.h>

#include "fiber.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr unsigned MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

struct Thread {
    Fiber fiber;
    char* stack;
    bool finished;
};

Thread threads[MOST_THREADS];
Thread* running;
Fiber scheduler;
void (*kernel)(const void*);
const void* kernel_argument;

// A fiber outlives its block, and serves the thread of the same number in the next.
void serve() {
    for (;;) {
        kernel(kernel_argument);
        running->finished = true;
        running->fiber.switch_to(scheduler);
    }
}

// Runs each thread to its next barrier. Returns how many have finished instead.
unsigned step(const dim3& block) {
    unsigned finished = 0;
    for (unsigned index = 0; index < block.x * block.y * block.z; index++) {
        running = &threads[index];
        if (!running->stack) {
            running->stack = static_cast<char*>(aligned_alloc(16, STACK_BYTES));
            running->fiber.prepare(serve, running->stack, STACK_BYTES);
        }
        threadIdx = {index % block.x, index / block.x % block.y, index / block.x / block.y};
        running->finished = false;
        scheduler.switch_to(running->fiber);
        finished += running->finished;
    }
    return finished;
}

void run_block(const dim3& block) {
    unsigned finished = 0;
    while (finished == 0) finished = step(block);
    if (finished != block.x * block.y * block.z) {
        fputs("stand-in: only some threads of a block reached __syncthreads\n", stderr);
        abort();
    }
}

}  // namespace

void __syncthreads() { running->fiber.switch_to(scheduler); }

void run_grid(const Launch& launch, void (*thread)(const void*), const void* argument) {
    kernel = thread;
    kernel_argument = argument;
    for (unsigned z = 0; z < launch.grid.z; z++) {
        for (unsigned y = 0; y < launch.grid.y; y++) {
            for (unsigned x = 0; x < launch.grid.x; x++) {
                blockIdx = {x, y, z};
                run_block(launch.block);
            }
        }
    }
}
