// The kernel for x86 CPUs with AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 8
#include "support.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace {

using Sums = Pairs;

// Unsigned codes times signed codes, neighbours added. 2 x 127 x 127 fits, so it never saturates.
inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return sums + (Sums)_mm256_maddubs_epi16((__m256i)positive, (__m256i)any);
}

// Each lane's two signed 16-bit sums, added.
inline Ints widen(Sums sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

// Eight vectors as an 8x8 matrix: swap single floats, then pairs, then halves.
inline void transpose(Floats* rows) {
  __m256 ones[8], pairs[8];
  for (int i = 0; i < 8; i += 2) {
    ones[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    ones[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  for (int half = 0; half < 8; half += 4) {
    for (int i = 0; i < 2; ++i) {
      pairs[half + 2 * i] = _mm256_shuffle_ps(ones[half + i], ones[half + i + 2], 0x44);
      pairs[half + 2 * i + 1] = _mm256_shuffle_ps(ones[half + i], ones[half + i + 2], 0xee);
    }
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(pairs[i], pairs[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(pairs[i], pairs[i + 4], 0x31);
  }
}

#include "attention.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

Status attend_avx2(const Problem& problem) { return attend(problem); }
#endif
