// The real dequantize.cu, for the stand-in driver.

#include "export.h"

#include <dequantize.cu>

EXPORT(dequantize, Batch)
