// The kernel for any CPU: the same integer arithmetic as avx2.cpp, without intrinsics.
#define LANES 8
#define PORTABLE
#include "support.h"

namespace {

using Sums = Pairs;
constexpr int kLargestPositive = 127;
using Shorts = int16_t __attribute__((vector_size(32)));

inline Sums add_products(Sums sums, Quads positive, Quads any) {
  const Sums a = (Sums)positive, b = (Sums)any;
  return sums + (a & 0xff) * (Sums)((Shorts)(b << 8) >> 8) + (a >> 8) * (Sums)((Shorts)b >> 8);
}

inline Ints widen(Sums sums) { return ((Ints)((Quads)sums << 16) >> 16) + ((Ints)sums >> 16); }

inline Floats maximum(Floats a, Floats b) {
  for (int lane = 0; lane < kLanes; ++lane) a[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
  return a;
}

inline void transpose(Floats* rows) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float kept = rows[i][j];
      rows[i][j] = rows[j][i];
      rows[j][i] = kept;
    }
  }
}

#include "attention.h"
#include "linear.h"
#include "peak.h"

}  // namespace

const Kernels kPortableKernels = {attend, round_tokens, apply, spin};
