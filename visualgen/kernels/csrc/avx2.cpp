// The kernel for x86 CPUs with AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "support.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace {

// Unsigned codes times signed codes, neighbours added. 2 x 127 x 127 fits, so it never saturates.
inline Sums multiply_pairs(Quads positive, Quads any) {
  return (Sums)_mm256_maddubs_epi16((__m256i)positive, (__m256i)any);
}

// Each lane's two signed 16-bit sums, added.
inline Ints widen(Sums sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

#include "attention.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

Status attend_avx2(const Problem& problem) { return attend(problem); }
#endif
