// The kernel for x86 CPUs with AVX-512 VNNI: avxvnni.cpp at twice the width.
#include "problem.h"

#if defined(HAS_VNNI_PATHS)
#define LANES 16
#include "support.h"
#include "x86.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vnni,fma")
#endif

namespace {

using Sums = Ints;
constexpr int kLargestPositive = 255;

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)positive, (__m512i)any);
}

inline Ints widen(Sums sums) { return sums; }

#include "zmm.h"
#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx512VnniKernels = {attend, round_tokens, apply, spin};
#endif
