// Runs every path that this CPU can take against attention in doubles, and prints the paths' numbers.
// The shapes are awkward and the buffers exact in size, so that a sanitizer sees any stray access.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "problem.h"

extern "C" int visualgen_can_take(int path);
extern "C" int visualgen_int8_attention(const Problem* problem, int path);
extern "C" void visualgen_round(const Rounding* problem, int path);
extern "C" int visualgen_int8_linear(const Linear* problem, int path);

int64_t block_of(const Cuts& cuts, int64_t token) {
  return std::upper_bound(cuts.starts, cuts.starts + cuts.count, token) - cuts.starts - 1;
}

bool row_is_right(const Problem& p, int64_t b, int64_t h, int64_t query) {
  const int64_t kv_head = h / (p.heads / p.kv_heads);
  std::vector<double> out(p.value_dim);
  double total = 0;
  for (int64_t key = 0; key < p.keys && !(p.causal && key > query); ++key) {
    const int64_t row = block_of(p.query_blocks, query), tail = key - (p.keys - p.tail_keys);
    const int64_t pair = ((b * p.heads + h) * p.query_blocks.count + row) * p.key_blocks.count + block_of(p.key_blocks, key);
    if (p.computed && !p.computed[pair]) continue;
    double score = (p.mask.data ? p.mask.at(b, h, query)[key] : 0) + (tail >= 0 ? p.tail_bias.at(b, h, row)[tail] : 0);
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
    std::vector<int64_t> starts[2] = {{0}, {0}};
    auto cut = [&](std::vector<int64_t>& at, int64_t tokens) {
      while (at.back() < tokens) at.push_back(std::min(tokens, at.back() + (trial % 2 ? up_to(kLargestBlock) : kLargestBlock)));
      at.shrink_to_fit();
      return Cuts{at.data(), int64_t(at.size()) - 1};
    };
    p.query_blocks = cut(starts[0], p.queries), p.key_blocks = cut(starts[1], p.keys);
    const int64_t pairs = p.batch * p.heads * p.query_blocks.count * p.key_blocks.count;
    const auto computed = std::make_unique<bool[]>(pairs);
    if (trial % 3 == 0) {
      for (int64_t pair = 0; pair < pairs; ++pair) computed[pair] = pair % p.key_blocks.count == 0 || rng() % 2;
      p.computed = computed.get(), p.skip_below = rng() % 2 * 3.0;
      p.tail_keys = p.key_blocks.size(p.key_blocks.count - 1);
      p.tail_bias = tensor(p.heads, p.query_blocks.count, p.tail_keys);
    }
    if (visualgen_int8_attention(&p, path) != kDone) return false;
    for (int64_t query = p.queries - 1; query >= 0; query -= 3) {
      if (!row_is_right(p, rng() % p.batch, rng() % p.heads, query)) return false;
    }
    p.k.data[0] = NAN;
    if (visualgen_int8_attention(&p, path) != kNotFinite) return false;
  }
  return true;
}

// Room for a rounded input, of exactly its size.
std::unique_ptr<float, decltype(&std::free)> room_for(int64_t tokens, int64_t inputs) {
  const int64_t padded = (tokens + kRoundedTokens - 1) / kRoundedTokens * kRoundedTokens;
  return {(float*)std::aligned_alloc(64, padded * inputs / kRun * kRoundedRunBytes), std::free};
}

bool linear_is_right(int path) {
  std::mt19937 rng(0);
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t tokens = 1 + rng() % 150, inputs = kRun * (1 + rng() % 3), outputs = 16 * (1 + rng() % 10);
    std::vector<float> x(tokens * inputs), scales(outputs, 0.01f), bias(outputs, 1), out(tokens * outputs);
    std::vector<int8_t> codes(outputs * inputs);
    for (float& value : x) value = trial ? int(rng() % 2001) / 1000.f - 1 : 1;
    for (int8_t& code : codes) code = trial ? int(rng() % 63) - 31 : 31;  // the first trial is the largest sum allowed
    const auto rounded = room_for(tokens, inputs);
    const Rounding plain = {x.data(), nullptr, rounded.get(), tokens, inputs, 2, 0};
    visualgen_round(&plain, path);
    const Weights weights = {codes.data(), scales.data(), bias.data()};
    const Linear p = {rounded.get(), weights, {}, out.data(), tokens, inputs, outputs, 2};
    if (visualgen_int8_linear(&p, path) != kDone) return false;
    for (int64_t cell = 0; cell < tokens * outputs; cell += 7) {
      double wanted = 1;
      for (int64_t i = 0; i < inputs; ++i) wanted += 0.01 * x[cell / outputs * inputs + i] * codes[cell % outputs * inputs + i];
      if (std::fabs(out[cell] - wanted) > 0.1 + 0.02 * std::fabs(wanted)) return false;
    }
    if (outputs < kRun) continue;
    // The norm and the gate run here for the sanitizers. test_int8_linear.py checks their values.
    const std::vector<float> norm(inputs, 1);
    const Rounding normed = {x.data(), norm.data(), rounded.get(), tokens, inputs, 2, 1e-6};
    visualgen_round(&normed, path);
    const auto hidden = room_for(tokens, outputs / kRun * kRun);
    const Linear gated = {rounded.get(), weights, weights, hidden.get(), tokens, inputs, outputs / kRun * kRun, 2};
    if (visualgen_int8_linear(&gated, path) != kDone) return false;
  }
  return true;
}

int main() {
  for (int path = 0; path < kPaths; ++path) {
    if (!visualgen_can_take(path)) continue;
    if (!path_is_right(path) || !linear_is_right(path)) return 1;
    std::printf("%d\n", path);
  }
}
