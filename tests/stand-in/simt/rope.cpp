// The real rope.cu, for the stand-in driver.

#include "export.h"

namespace {
#include <rope.cu>
}

EXPORT(rope_f16, Batch)
EXPORT(rope_bf16, Batch)
EXPORT(rope_f32, Batch)
EXPORT(rope_q8_0, Batch)
EXPORT(rope_q8_0_to_f16, Batch)
EXPORT(rope_q8_0_to_bf16, Batch)
EXPORT(rope_q8_0_to_f32, Batch)
