// Turns the kernels of a real .cu file into kernels for the stand-in driver.
//
// That file is included in an unnamed namespace, and so its own headers are included here. Otherwise
// a template's shared memory would be a weak symbol, which AddressSanitizer does not guard.

#pragma once

#include <type_traits>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "simt.h"

#define EXPORT(name, Argument) extern "C" const Kernel stand_in_##name = {sizeof(Argument), THREADS, run_kernel<Argument, name>};
