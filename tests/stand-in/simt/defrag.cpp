// The real defrag.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <defrag.cu>
}

EXPORT(defrag, Defrag)
EXPORT(defrag_octets, Octets)
