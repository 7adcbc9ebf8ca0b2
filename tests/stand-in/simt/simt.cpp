// Runs a grid with one fiber for each thread of a block.
//
// A thread runs alone until it has to wait for its warp, and a warp until it has to wait for its
// block. No GPU's schedule is more lopsided, so a missing barrier shows. Blocks run from the last to
// the first, and warps in turn upwards and downwards, so that no order can be relied on.

#include "simt.h"

#include <stdio.h>
#include <stdlib.h>

#include "fiber.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr unsigned MOST_THREADS = 1024;
constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 64 << 10;

enum class Stop { Warp, Block, End };

struct Thread {
    Fiber fiber;
    char* stack;
    Stop stop;
};

Thread threads[MOST_THREADS];
Thread* running;
Fiber scheduler;
void (*kernel)(const void*);
const void* kernel_argument;
// What the running warp's lanes brought to its last meeting, and what they bring to the next.
uint64_t last_meeting[WARP], next_meeting[WARP];
bool upwards;

void stop_at(Stop stop) {
    running->stop = stop;
    running->fiber.switch_to(scheduler);
}

// A fiber outlives its block, and serves the thread of the same number in the next.
void serve() {
    for (;;) {
        kernel(kernel_argument);
        stop_at(Stop::End);
    }
}

void require(bool holds, const char* problem) {
    if (holds) return;
    fprintf(stderr, "stand-in: %s\n", problem);
    abort();
}

// Runs a warp up to the block's next barrier, or to its end.
Stop run_warp(unsigned warp) {
    for (;;) {
        for (unsigned index = warp * WARP; index < (warp + 1) * WARP; index++) {
            running = &threads[index];
            if (!running->stack) {
                // The odd distance keeps the stacks out of each other's cache lines.
                running->stack = static_cast<char*>(aligned_alloc(16, STACK_BYTES + 320));
                running->fiber.prepare(serve, running->stack, STACK_BYTES);
            }
            threadIdx = {index, 0, 0};
            scheduler.switch_to(running->fiber);
            require(running->stop == threads[warp * WARP].stop, "only some threads of a warp reached a barrier");
        }
        if (running->stop != Stop::Warp) return running->stop;
        memcpy(last_meeting, next_meeting, sizeof(last_meeting));
    }
}

void run_block(unsigned warps) {
    upwards = !upwards;
    for (unsigned ended = 0; ended == 0;) {
        for (unsigned warp = 0; warp < warps; warp++) ended += run_warp(upwards ? warp : warps - 1 - warp) == Stop::End;
        require(ended == 0 || ended == warps, "only some threads of a block reached __syncthreads");
    }
}

}  // namespace

void __syncthreads() { stop_at(Stop::Block); }

const uint64_t* meet_in_warp(uint32_t mask, uint64_t brought) {
    require(mask == 0xffffffff, "only whole warps can meet");
    next_meeting[threadIdx.x % WARP] = brought;
    stop_at(Stop::Warp);
    return last_meeting;
}

void run_grid(const Launch& launch, void (*thread)(const void*), const void* argument) {
    require(launch.block.x % WARP == 0 && launch.block.y * launch.block.z * launch.grid.z == 1, "this launch's shape is not supported");
    kernel = thread;
    kernel_argument = argument;
    for (unsigned y = launch.grid.y; y-- > 0;) {
        for (unsigned x = launch.grid.x; x-- > 0;) {
            blockIdx = {x, y, 0};
            run_block(launch.block.x / WARP);
        }
    }
}
