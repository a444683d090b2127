// What Python hands to the kernel. visualgen/kernels/library.py mirrors these structs.
#pragma once
#include <cstdint>

// A float32 tensor (batch, head, row, column). Strides count elements, and are 0 where it broadcasts.
struct View {
  float* data;
  int64_t batch, head, row, column;

  float* at(int64_t b, int64_t h, int64_t r) const { return data + b * batch + h * head + r * row; }
};

struct Problem {
  View q, k, v;  // columns are adjacent
  View mask;     // added to the scores; data is null if there is none
  View out, lse;
  int64_t batch, heads, kv_heads, queries, keys, dim, value_dim;
  int64_t causal, smooth_k, threads;
  double scale;
};

enum Status : int { kDone = 0, kNotFinite = 1, kOutOfMemory = 2 };

enum Path : int { kPortable, kNeon, kAvx2, kAvx512, kPaths };

// Apple's compiler has the dot product on already. Elsewhere it is switched on for one file, which old clangs cannot do.
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !(__clang__ && __clang_major__ < 16)))
#define HAS_NEON_PATH
#endif

Status attend_portable(const Problem& problem);
Status attend_neon(const Problem& problem);
Status attend_avx2(const Problem& problem);
Status attend_avx512(const Problem& problem);
