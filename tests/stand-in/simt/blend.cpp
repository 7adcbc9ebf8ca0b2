// The real blend.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <blend.cu>
}

EXPORT(blend, const Blend*)
