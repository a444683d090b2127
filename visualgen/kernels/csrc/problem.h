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

// From slowest to fastest. A CPU that can take one path can take those before it.
enum Path : int { kPortable = 0, kAvx2 = 1, kAvx512 = 2 };

Status attend_portable(const Problem& problem);
Status attend_avx2(const Problem& problem);
Status attend_avx512(const Problem& problem);
