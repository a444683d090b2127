// The kernel for x86 CPUs with AVX2.
#include "problem.h"

#if defined(__x86_64__)
#define LANES 8
#include "support.h"
#include "x86.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace {

using Sums = Pairs;
constexpr int kLargestPositive = 127;

// Unsigned codes times signed codes, neighbours added. 2 x 127 x 127 fits, so it never saturates.
inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return sums + (Sums)_mm256_maddubs_epi16((__m256i)positive, (__m256i)any);
}

// Each lane's two signed 16-bit sums, added.
inline Ints widen(Sums sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

#include "ymm.h"
#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx2Kernels = {attend, round_tokens, apply, spin};
#endif
