// A suspended call stack. prepare() makes one that will start in `entry`, which must not return;
// switch_to() suspends the caller as this fiber and resumes another.

#pragma once

#include <stddef.h>

#ifdef __x86_64__

// swapcontext makes a system call each time, and a launch switches a million times.
extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
    .pushsection .text
    .hidden switch_stacks
    .globl switch_stacks
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

class Fiber {
    void* top;

public:
    void prepare(void (*entry)(), char* stack, size_t bytes) {
        // From the end: the return address that `entry` never uses, `entry`, six registers.
        void** end = reinterpret_cast<void**>(stack + bytes);
        end[-1] = nullptr;
        end[-2] = reinterpret_cast<void*>(entry);
        top = end - 8;
    }

    void switch_to(Fiber& other) { switch_stacks(&top, other.top); }
};

#else

#include <ucontext.h>

class Fiber {
    ucontext_t context;

public:
    void prepare(void (*entry)(), char* stack, size_t bytes) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack;
        context.uc_stack.ss_size = bytes;
        makecontext(&context, entry, 0);
    }

    void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
