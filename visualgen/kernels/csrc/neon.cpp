// The kernel for Arm CPUs with the dot-product instruction.
#include "problem.h"

#if defined(HAS_NEON_PATH)
#include <arm_neon.h>

#define LANES 4
#include "support.h"

#if !defined(__ARM_FEATURE_DOTPROD) && defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

namespace {

// One instruction multiplies a quad and adds it in 32 bits.
using Sums = Ints;
constexpr int kLargestPositive = 127;  // both sides are read as signed bytes

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return (Sums)vdotq_s32((int32x4_t)sums, (int8x16_t)positive, (int8x16_t)any);
}

inline Ints widen(Sums sums) { return sums; }

inline Floats maximum(Floats a, Floats b) { return (Floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }

inline void transpose(Floats* rows) {
  const float32x4x4_t columns = vld4q_f32((const float*)rows);
  for (int i = 0; i < 4; ++i) rows[i] = (Floats)columns.val[i];
}

#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

#if !defined(__ARM_FEATURE_DOTPROD) && defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kNeonKernels = {attend, round_tokens, apply, spin};
#endif
