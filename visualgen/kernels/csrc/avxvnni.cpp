// The kernel for x86 CPUs with AVX-VNNI, which multiplies a quad and adds it in 32 bits in one instruction.
#include "problem.h"

#if defined(HAS_VNNI_PATHS)
#define LANES 8
#include "support.h"
#include "x86.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,avxvnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avxvnni")
#endif

namespace {

using Sums = Ints;
constexpr int kLargestPositive = 255;

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return (Sums)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)positive, (__m256i)any);
}

inline Ints widen(Sums sums) { return sums; }

#include "ymm.h"
#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvxVnniKernels = {attend, round_tokens, apply, spin};
#endif
