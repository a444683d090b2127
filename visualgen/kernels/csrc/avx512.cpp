// The kernel for x86 CPUs with AVX-512: avx2.cpp at twice the width.
#include "problem.h"

#if defined(__x86_64__)
#define LANES 16
#include "support.h"
#include "x86.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,fma"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,fma")
#endif

namespace {

using Sums = Pairs;
constexpr int kLargestPositive = 127;

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return sums + (Sums)_mm512_maddubs_epi16((__m512i)positive, (__m512i)any);
}

inline Ints widen(Sums sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

#include "zmm.h"
#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx512Kernels = {attend, round_tokens, apply, spin};
#endif
