// The real dequantize.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <dequantize.cu>
}

EXPORT(dequantize, Batch)
