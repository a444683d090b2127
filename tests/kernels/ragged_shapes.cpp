// Runs every path that this CPU can take against attention in doubles, and prints the paths' numbers.
// The shapes are awkward and the buffers exact in size, so that a sanitizer sees any stray access.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "problem.h"

extern "C" int visualgen_can_take(int path);
extern "C" int visualgen_int8_attention(const Problem* problem, int path);

bool row_is_right(const Problem& p, int64_t b, int64_t h, int64_t query) {
  const int64_t kv_head = h / (p.heads / p.kv_heads);
  std::vector<double> out(p.value_dim);
  double total = 0;
  for (int64_t key = 0; key < p.keys && !(p.causal && key > query); ++key) {
    double score = p.mask.data ? p.mask.at(b, h, query)[key] : 0;
    for (int d = 0; d < p.dim; ++d) score += p.scale * p.q.at(b, h, query)[d] * p.k.at(b, kv_head, key)[d];
    const double weight = std::exp(score);
    total += weight;
    for (int d = 0; d < p.value_dim; ++d) out[d] += weight * p.v.at(b, kv_head, key)[d];
  }
  bool right = std::fabs(std::log(total) - *p.lse.at(b, h, query)) < 0.05;
  for (int d = 0; d < p.value_dim; ++d) right &= std::fabs(out[d] / total - p.out.at(b, h, query)[d]) < 0.04;
  return right;
}

bool path_is_right(int path) {
  std::mt19937 rng(0);
  auto up_to = [&](int most) { return int64_t(1 + rng() % most); };
  for (int trial = 0; trial < 80; ++trial) {
    Problem p = {};
    p.batch = up_to(2), p.kv_heads = up_to(2), p.heads = p.kv_heads * up_to(2);
    p.queries = up_to(150), p.keys = up_to(300), p.dim = up_to(256), p.value_dim = up_to(256);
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
    if (visualgen_int8_attention(&p, path) != kDone) return false;
    for (int64_t query = p.queries - 1; query >= 0; query -= 3) {
      if (!row_is_right(p, rng() % p.batch, rng() % p.heads, query)) return false;
    }
    p.k.data[0] = NAN;
    if (visualgen_int8_attention(&p, path) != kNotFinite) return false;
  }
  return true;
}

int main() {
  for (int path = 0; path < kPaths; ++path) {
    if (!visualgen_can_take(path)) continue;
    if (!path_is_right(path)) return 1;
    std::printf("%d\n", path);
  }
}
