// The real quantize.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <quantize.cu>
}

EXPORT(quantize, Batch)
EXPORT(quantize_in_bands, Batch)
