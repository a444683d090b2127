// The kernel for x86 CPUs with AVX-512: avx2.cpp at twice the width, which is what SDPA has there too.
#if defined(__x86_64__)
#pragma GCC diagnostic push
#if !defined(__clang__)  // g++ 12 warns of its own header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#define LANES 16
#include "support.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,fma"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,fma")
#endif

namespace {

using Sums = Pairs;

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  return sums + (Sums)_mm512_maddubs_epi16((__m512i)positive, (__m512i)any);
}

inline Ints widen(Sums sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

// Sixteen vectors as a 16x16 matrix. Each round of interleaving moves one bit from row index to column index.
inline void transpose(Floats* rows) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Floats mixed[16];
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
    }
    for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}

#include "attention.h"

}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

Status attend_avx512(const Problem& problem) { return attend(problem); }
#endif
