// The real distance.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <distance.cu>
}

EXPORT(distance, const Pair*)
