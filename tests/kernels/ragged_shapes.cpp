// Runs every path on awkward shapes, in buffers of the exact size, so that a sanitizer sees any stray access.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "problem.h"

extern "C" int visualgen_best_path();
extern "C" int visualgen_int8_attention(const Problem* problem, int path);

int main() {
  std::mt19937 rng(0);
  auto up_to = [&](int most) { return int64_t(1 + rng() % most); };
  for (int trial = 0; trial < 120; ++trial) {
    Problem p = {};
    p.batch = up_to(2), p.kv_heads = up_to(2), p.heads = p.kv_heads * up_to(2);
    p.queries = up_to(90), p.keys = up_to(300), p.dim = up_to(256), p.value_dim = up_to(256);
    if (trial < 2) p.dim = p.value_dim = trial ? 256 : 1;
    p.causal = rng() % 2, p.smooth_k = rng() % 2, p.threads = up_to(3), p.scale = 0.1;
    std::vector<std::vector<float>> buffers;
    auto tensor = [&](int64_t heads, int64_t rows, int64_t columns) {
      auto& values = buffers.emplace_back(p.batch * heads * rows * columns);
      for (float& value : values) value = int(rng() % 2001) / 1000.f - 1;
      return View{values.data(), heads * rows * columns, rows * columns, columns, 1};
    };
    p.q = tensor(p.heads, p.queries, p.dim), p.k = tensor(p.kv_heads, p.keys, p.dim);
    p.v = tensor(p.kv_heads, p.keys, p.value_dim), p.lse = tensor(p.heads, p.queries, 1);
    if (rng() % 2) p.mask = tensor(p.heads, p.queries, p.keys);
    p.out = tensor(p.heads, p.queries, p.value_dim);
    if (visualgen_int8_attention(&p, kPortable) != kDone) return 1;
    const std::vector<float> portable = buffers.back();
    for (int path = kAvx2; path <= visualgen_best_path(); ++path) {
      if (visualgen_int8_attention(&p, path) != kDone) return 1;
      for (size_t i = 0; i < portable.size(); ++i) {
        if (!(std::fabs(portable[i] - p.out.data[i]) < 0.02f)) return 2;
      }
    }
  }
  std::puts("clean");
}
