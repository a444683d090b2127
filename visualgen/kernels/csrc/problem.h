// What Python hands to the kernel. visualgen/kernels/int8.py and int8_linear.py mirror these structs.
#pragma once
#include <cstdint>

// A float32 tensor (batch, head, row, column). Strides count elements, and are 0 where it broadcasts.
struct View {
  float* data;
  int64_t batch, head, row, column;

  float* at(int64_t b, int64_t h, int64_t r) const { return data + b * batch + h * head + r * row; }
};

constexpr int kLargestBlock = 128;

// Consecutive tokens, cut into blocks of 1 to kLargestBlock.
struct Cuts {
  const int64_t* starts;  // count + 1 of them
  int64_t count;

  int size(int64_t block) const { return starts[block + 1] - starts[block]; }
};

struct Problem {
  View q, k, v;    // columns are adjacent
  View mask;       // added to the scores; data is null if there is none
  View out, lse;
  View tail_bias;  // added to the last tail_keys keys, which begin a block; it has a row for each block of queries
  Cuts query_blocks, key_blocks;
  bool* computed;  // (batch, head, query block, key block): which pairs to compute, or null for all
  int64_t batch, heads, kv_heads, queries, keys, dim, value_dim;
  int64_t causal, smooth_k, threads, tail_keys;
  int64_t exempt;  // leading blocks of keys that skip_below never drops
  double scale;
  double skip_below;  // if positive, a pair whose weights are all under this share of their rows' peaks leaves `computed`
};

// A linear layer's input is rounded in runs of kRun channels. Each run of a token takes kRoundedRunBytes, the tokens
// are padded to a multiple of kRoundedTokens, and the whole is aligned to 64 bytes. Only linear.h knows the order.
constexpr int kRun = 64, kRoundedRunBytes = kRun + sizeof(float), kRoundedTokens = 32;

// Tensors are contiguous from here on, and `inputs` is a multiple of kRun.
struct Rounding {
  const float* x;     // (tokens, inputs)
  const float* norm;  // (inputs): the weight of an RMS norm to apply first, or null
  void* rounded;
  int64_t tokens, inputs, threads;
  double eps;  // of that norm
};

struct Weights {
  const int8_t* codes;         // (outputs, inputs)
  const float *scales, *bias;  // (outputs); bias may be null
};

// out = x (codes * scales)^T + bias, where `outputs` is a multiple of 16. With a gate, that is multiplied by the SiLU
// of the gate's own product, and written as a rounded input. `outputs` is then a multiple of kRun.
struct Linear {
  const void* rounded;
  Weights weights, gate;  // gate.codes may be null
  float* out;
  int64_t tokens, inputs, outputs, threads;
};

enum Status : int { kDone = 0, kNotFinite = 1, kOutOfMemory = 2 };

enum Path : int { kPortable, kNeon, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kPaths };

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HAS_VNNI_PATHS
#endif

// Apple's compiler has the dot product on already. Elsewhere it is switched on for one file, which old clangs cannot do.
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !(__clang__ && __clang_major__ < 16)))
#define HAS_NEON_PATH
#endif

// What each instruction set's file provides.
struct Kernels {
  Status (*attend)(const Problem&);
  void (*round)(const Rounding&);
  Status (*linear)(const Linear&);
  int64_t (*spin)(bool in_int8, int64_t rounds, int64_t threads);
};
extern const Kernels kPortableKernels, kNeonKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels;
