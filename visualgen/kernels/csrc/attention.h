// Flash-style INT8 attention: scores, softmax and P times V for a block of keys at a time, so the
// score matrix is never stored. Each instruction set's file defines Sums, add_products,
// widen, maximum and transpose, and then includes this one.
#include "quantize.h"
#include "key_values.h"

constexpr int kTileQueries = 2 * kLanes;
constexpr int kNarrow = kLanes == 16 ? 8 : 4;  // lines that meet a tile at once; their sums stay in registers
constexpr int kTilesPerTask = 4;  // they reuse each block of K and V while it is in the cache
constexpr float kLog2E = 1.44269504f, kLowest = -3e38f;

// 2^x for x <= 0. The rough form errs by 0.2%, well under one step of a 7-bit code.
template <bool kRough>
inline Floats exp2_of(Floats x) {
  x = maximum(x, splat(-60));
  const Floats whole = x + kRounder, f = x - (whole - kRounder);
  const Floats power = kRough ? 1 + f * (0.70294f + f * 0.23986f)
                              : 1 + f * (0.693147f + f * (0.240222f + f * (0.0555072f + f * (0.00967126f + f * 0.00133358f))));
  return (Floats)((Quads)power + ((Quads)whole << 23));
}

// The inner loop of both products: two panels of unsigned lines times kNarrow signed ones.
// `narrow` points at the first of those, which are neighbouring lanes of a panel.
inline void multiply(const Quads* left, const Quads* right, const uint32_t* narrow, int quads, Sums (&sums)[kNarrow][2]) {
#pragma GCC unroll 2
  for (int quad = 0; quad < quads; ++quad) {
#pragma GCC unroll 8
    for (int i = 0; i < kNarrow; ++i) {
      const Quads codes = splat_quad(narrow[quad * kLanes + i]);
      sums[i][0] = add_products(sums[i][0], left[quad], codes);
      sums[i][1] = add_products(sums[i][1], right[quad], codes);
    }
  }
}

// A query in each lane, and their softmax so far. Scores are in units of log 2.
struct Panel {
  Quads q[kMaxDim / 4];
  Floats q_step;
  Floats shift;          // what centring K takes from every score
  Floats peak, total;    // the largest score, and the sum of 2^(score - peak)
  Floats out[kMaxDim];   // V summed with those same weights
};

// A panel against the block at hand.
struct Scratch {
  Floats scores[kBlockKeys];
  Floats peak;
  Quads p[kValueQuads];
  Floats p_step;
};

// The number of runs is a template argument so that their loop unrolls, and its branches go.
template <int kRuns>
inline void find_scores(const KeyValues& kv, const Block& block, const Panel* panels, Scratch* scratch) {
  Floats peaks[2] = {splat(kLowest), splat(kLowest)};
  for (int key = 0; key < block.keys; key += kNarrow) {
    const int panel = key / kLanes, lane = key % kLanes;
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run) {
      const int start = run * kScoreQuads;
      Sums sums[kNarrow][2];
      for (int i = 0; i < kNarrow; ++i) sums[i][0] = sums[i][1] = (Sums)splat_quad(block.k_undo[panel * kRuns + run][lane + i]);
      const uint32_t* codes = (const uint32_t*)(block.k + panel * kv.quads + start) + lane;
      multiply(panels[0].q + start, panels[1].q + start, codes, std::min(kScoreQuads, kv.quads - start), sums);
#pragma GCC unroll 16
      for (int n = 0; n < 2 * kNarrow; ++n) {
        const int i = n / 2, side = n % 2;
        Floats& score = scratch[side].scores[key + i];
        const Ints product = run > 0 ? widen(sums[i][side]) + (Ints)score : widen(sums[i][side]);
        if (run + 1 < kRuns) {
          score = (Floats)product;  // the integer's bits wait here for the next run
        } else {
          score = __builtin_convertvector(product, Floats) * (block.k_step[panel][lane + i] * panels[side].q_step);
          peaks[side] = maximum(peaks[side], score);
        }
      }
    }
  }
  scratch[0].peak = peaks[0];
  scratch[1].peak = peaks[1];
}

constexpr decltype(&find_scores<1>) kFindScores[] = {find_scores<1>, find_scores<2>, find_scores<3>, find_scores<4>};

// The slow path: masks, the causal diagonal and a ragged last block. It finds the peak afresh.
inline void hide_scores(const Problem& p, int64_t b, int64_t h, int64_t query, int64_t first_key, int keys, Scratch& s) {
  const Floats hidden = splat(-INFINITY);
  for (int key = keys; key % 4; ++key) s.scores[key] = hidden;
  for (int lane = 0; lane < std::min<int64_t>(kLanes, p.queries - query); ++lane) {
    if (p.mask.data) {
      const float* row = p.mask.at(b, h, query + lane) + first_key * p.mask.column;
      for (int key = 0; key < keys; ++key) {
        const float bias = row[key * p.mask.column];
        const float scaled = bias == -INFINITY ? bias : std::max(bias * kLog2E, kLowest);
        s.scores[key][lane] += std::isnan(bias) ? INFINITY : scaled;  // maximum() drops NaN, but keeps infinity
      }
    }
    if (p.causal) {
      for (int64_t key = std::max<int64_t>(query + lane + 1 - first_key, 0); key < keys; ++key) s.scores[key][lane] = -INFINITY;
    }
  }
  s.peak = splat(kLowest);
  for (int key = 0; key < keys; ++key) s.peak = maximum(s.peak, s.scores[key]);
}

// Scores to P's codes. Each block has its own scale, so a faint block keeps all seven bits.
inline void soften(int quads, int value_dim, Panel& panel, Scratch& s) {
  const Floats block_peak = s.peak;
  Floats squares[2] = {};
  for (int quad = 0; quad < quads; ++quad) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Floats weight = s.scores[4 * quad + i] = exp2_of<true>(s.scores[4 * quad + i] - block_peak);
      squares[i / 2] += weight * weight;
    }
  }
  const Floats gain = gain_for(maximum(squares[0], squares[1]), 127);
  Sums total = {};  // of the rounded codes, so that the weights still add up to exactly one
  for (int quad = 0; quad < quads; ++quad) {
    s.p[quad] = pack(s.scores + 4 * quad, gain, 0);
    total = add_products(total, s.p[quad], splat_quad(0x01010101));
  }
  const Floats peak = maximum(panel.peak, block_peak);
  if (std::memcmp(&peak, &panel.peak, sizeof peak) != 0) {
    const Floats fade = exp2_of<false>(panel.peak - peak);
    for (int d = 0; d < value_dim; ++d) panel.out[d] *= fade;
    panel.total *= fade;
    panel.peak = peak;
  }
  s.p_step = exp2_of<false>(block_peak - peak) / gain;
  panel.total += to_floats(total) * s.p_step;
}

inline void add_values(const Block& block, int quads, int value_dim, const Scratch* scratch, Panel* panels) {
  for (int d = 0; d < value_dim; d += kNarrow) {
    const int panel = d / kLanes, lane = d % kLanes;
    Sums sums[kNarrow][2] = {};
    multiply(scratch[0].p, scratch[1].p, (const uint32_t*)(block.v + panel * kValueQuads) + lane, quads, sums);
#pragma GCC unroll 16
    for (int n = 0; n < 2 * kNarrow; ++n) {
      const int i = n / 2, side = n % 2;
      panels[side].out[d + i] += to_floats(sums[i][side]) * (block.v_step[panel][lane + i] * scratch[side].p_step);
    }
  }
}

// Returns false if the queries hold NaN or infinity.
inline bool start_panel(const Problem& p, const KeyValues& kv, const float* k_mean, int64_t b, int64_t h, int64_t query, Panel& panel) {
  static constexpr float kNoCentre[kMaxDim] = {};
  Floats terms[kMaxDim];
  gather_rows(p.q.at(b, h, std::min(query, p.queries - 1)), p.q.row, p.queries - query, p.dim, kNoCentre, terms);
  panel.q_step = quantize(terms, kv.quads, kScoreQuads, kQueryOffset - 1, kQueryOffset, panel.q) * float(p.scale * kLog2E);
  Floats shifts[4] = {};
  for (int quad = 0; quad < kv.quads; ++quad) {
    for (int i = 0; i < 4; ++i) shifts[i] += terms[4 * quad + i] * k_mean[4 * quad + i];
  }
  panel.shift = (shifts[0] + shifts[1] + shifts[2] + shifts[3]) * float(p.scale);
  panel.peak = splat(kLowest);
  panel.total = Floats{};
  std::memset(panel.out, 0, sizeof(Floats) * kLanes * kv.v_panels);
  return !any_nan(panel.q_step);
}

// Returns false if the scores overflowed.
inline bool finish_panel(const Problem& p, const float* v_mean, int64_t b, int64_t h, int64_t query, Panel& panel) {
  for (int d = 0; d < p.value_dim; d += kLanes) transpose(panel.out + d);
  for (int lane = 0; lane < std::min<int64_t>(kLanes, p.queries - query); ++lane) {
    if (!std::isfinite(panel.peak[lane])) return false;
    const float total = panel.total[lane], share = 1 / total;
    float* out = p.out.at(b, h, query + lane);
    for (int d = 0; d < p.value_dim; d += kLanes) {  // a row whose keys are all masked is zero, as in SDPA
      store(out + d, total > 0 ? panel.out[d + lane] * share + load(v_mean + d, kLanes) : Floats{}, p.value_dim - d);
    }
    *p.lse.at(b, h, query + lane) = panel.peak[lane] / kLog2E + std::log(total) + panel.shift[lane];
  }
  return true;
}

inline bool attend_queries(const Problem& p, const KeyValues& kv, int64_t b, int64_t h, int64_t first) {
  const int64_t kv_head = b * p.kv_heads + h / (p.heads / p.kv_heads);
  const int count = 2 * std::min<int64_t>(kTilesPerTask, ceil_div(p.queries - first, kTileQueries));
  Panel panels[2 * kTilesPerTask];
  Scratch scratch[2];
  for (int i = 0; i < count; ++i) {
    if (!start_panel(p, kv, kv.k_mean(kv_head), b, h, first + i * kLanes, panels[i])) return false;
  }
  for (int64_t index = 0; index < kv.blocks; ++index) {
    const Block block = kv.block(kv_head, index);
    const int64_t first_key = index * kBlockKeys;
    const int quads = ceil_div(block.keys, 4);
    for (int i = 0; i < count; i += 2) {
      const int64_t query = first + i * kLanes;
      if (p.causal && first_key >= query + kTileQueries) continue;
      kFindScores[kv.runs - 1](kv, block, panels + i, scratch);
      const bool irregular = p.mask.data || block.keys % kNarrow || (p.causal && first_key + block.keys > query);
      for (int side = 0; side < 2; ++side) {
        if (irregular) hide_scores(p, b, h, query + side * kLanes, first_key, block.keys, scratch[side]);
        soften(quads, p.value_dim, panels[i + side], scratch[side]);
      }
      add_values(block, quads, p.value_dim, scratch, panels + i);
    }
  }
  for (int i = 0; i < count; ++i) {
    if (!finish_panel(p, kv.v_mean(kv_head), b, h, first + i * kLanes, panels[i])) return false;
  }
  return true;
}

inline Status attend(const Problem& p) {
  KeyValues kv(p);
  std::atomic<bool> finite{true};
  const int64_t kv_heads = p.batch * p.kv_heads, span = kTilesPerTask * kTileQueries, tasks = ceil_div(p.queries, span);
  parallel_for(2 * kv_heads, p.threads, [&](int64_t task) { kv.find_mean(task / 2, task % 2); });
  parallel_for(kv_heads * kv.blocks, p.threads, [&](int64_t task) {
    if (!kv.fill(task / kv.blocks, task % kv.blocks)) finite = false;
  });
  parallel_for(p.batch * p.heads * tasks, p.threads, [&](int64_t task) {
    const int64_t head = task / tasks;
    if (finite && !attend_queries(p, kv, head / p.heads, head % p.heads, task % tasks * span)) finite = false;
  });
  return finite ? kDone : kNotFinite;
}
