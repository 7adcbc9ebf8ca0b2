// Turns the kernels of a real .cu file into kernels for the stand-in driver.

#pragma once

#include "simt.h"

#define EXPORT(name, Argument) extern "C" const Kernel stand_in_##name = {sizeof(Argument), THREADS, run_kernel<Argument, name>};
