// Flash-style INT8 attention. A task takes one block of queries through the blocks of keys, so the
// score matrix is never stored, and a pair of blocks that is left out costs nothing. Each instruction
// set's file defines Sums, kLargestPositive, add_products, widen, maximum and transpose, and then
// includes this one.
#include "quantize.h"
#include "key_values.h"
#include "tile.h"

struct Task {
  int64_t b, h, block;
  int64_t first, end;  // its queries

  int lanes_from(int64_t query) const { return std::clamp<int64_t>(end - query, 0, kLanes); }
};

// The slow path: biases, the causal diagonal and a ragged block. It finds the peak afresh.
inline void hide_scores(const Problem& p, const Task& t, int64_t query, int64_t first_key, int keys, Scratch& s) {
  for (int key = keys; key % 4; ++key) s.scores[key] = splat(-INFINITY);
  if (const int64_t place = first_key - (p.keys - p.tail_keys); place >= 0) {
    const float* row = p.tail_bias.at(t.b, t.h, t.block) + place;
    for (int key = 0; key < keys; ++key) s.scores[key] += row[key] * kLog2E;
  }
  for (int lane = 0; lane < t.lanes_from(query); ++lane) {
    if (p.mask.data) {
      const float* row = p.mask.at(t.b, t.h, query + lane) + first_key * p.mask.column;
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

// skip_softmax's vote: whether every query's best score here is far below its best so far.
inline bool all_faint(const Task& t, const Panel* panels, const Scratch* scratch, float least_gap) {
  for (int i = 0; t.first + i * kLanes < t.end; ++i) {
    const Floats gap = scratch[i].peak - panels[i].peak;
    bool faint = true;
    for (int lane = 0; lane < t.lanes_from(t.first + i * kLanes); ++lane) faint &= gap[lane] < least_gap;
    if (!faint) return false;
  }
  return true;
}

// Returns false if the queries hold NaN or infinity.
inline bool start_panel(const Problem& p, const KeyValues& kv, const float* k_mean, const Task& t, int64_t query, Panel& panel) {
  static constexpr float kNoCentre[kMaxDim] = {};
  Floats terms[kMaxDim];
  gather_rows(p.q.at(t.b, t.h, std::min(query, t.end - 1)), p.q.row, t.end - query, p.dim, kNoCentre, terms);
  panel.q_step = quantize(terms, kv.quads, kScoreQuads, kQueryOffset - 1, kQueryOffset, panel.q) * float(p.scale * kLog2E);
  Floats shifts[4] = {};
  for (int quad = 0; quad < kv.quads; ++quad) {
    for (int i = 0; i < 4; ++i) shifts[i] += terms[4 * quad + i] * k_mean[4 * quad + i];
  }
  panel.shift = (shifts[0] + shifts[1] + shifts[2] + shifts[3]) * float(p.scale);
  panel.peak = panel.base = splat(kLowest);
  panel.total = Floats{};
  std::memset(panel.out, 0, sizeof(Floats) * kLanes * kv.v_panels);
  return !any_nan(panel.q_step);
}

// Returns false if the scores overflowed.
inline bool finish_panel(const Problem& p, const float* v_mean, const Task& t, int64_t query, Panel& panel) {
  for (int d = 0; d < p.value_dim; d += kLanes) transpose(panel.out + d);
  for (int lane = 0; lane < t.lanes_from(query); ++lane) {
    if (!std::isfinite(panel.peak[lane])) return false;
    const float total = panel.total[lane], share = 1 / total;
    float* out = p.out.at(t.b, t.h, query + lane);
    for (int d = 0; d < p.value_dim; d += kLanes) {  // a row whose keys are all masked is zero, as in SDPA
      store(out + d, total > 0 ? panel.out[d + lane] * share + load(v_mean + d, kLanes) : Floats{}, p.value_dim - d);
    }
    *p.lse.at(t.b, t.h, query + lane) = panel.base[lane] / kLog2E + std::log(total) + panel.shift[lane];
  }
  return true;
}

inline bool attend_queries(const Problem& p, const KeyValues& kv, const Task& t) {
  const int64_t kv_head = t.b * p.kv_heads + t.h / (p.heads / p.kv_heads);
  const int count = 2 * ceil_div(t.end - t.first, kTileQueries);
  Panel panels[kLargestBlock / kLanes];
  Scratch scratch[kLargestBlock / kLanes];
  for (int i = 0; i < count; ++i) {
    if (!start_panel(p, kv, kv.k_mean(kv_head), t, t.first + i * kLanes, panels[i])) return false;
  }
  // A vote needs every tile's scores at once. Otherwise each tile is finished while its scores are in the first cache.
  const bool voting = p.skip_below > 0;
  const int together = voting ? count : 2;
  const float least_gap = voting ? std::log2(p.skip_below) : 0;
  bool* computed = p.computed ? p.computed + ((t.b * p.heads + t.h) * p.query_blocks.count + t.block) * kv.blocks : nullptr;

  for (int64_t index = 0; index < kv.blocks; ++index) {
    const int64_t first_key = p.key_blocks.starts[index];
    if (p.causal && first_key >= t.end) break;
    if (computed && !computed[index]) continue;
    const Block block = kv.block(kv_head, index);
    const int quads = ceil_div(block.keys, 4);
    const bool irregular = p.mask.data || block.keys % kNarrow || first_key >= p.keys - p.tail_keys ||
                           (p.causal && first_key + block.keys > t.first);
    for (int start = 0; start < count; start += together) {
      for (int i = 0; i < together; i += 2) kFindScores[kv.runs - 1](kv, block, panels + start + i, scratch + i);
      for (int i = 0; irregular && i < together; ++i) {
        hide_scores(p, t, t.first + (start + i) * kLanes, first_key, block.keys, scratch[i]);
      }
      if (voting && index >= p.exempt && all_faint(t, panels, scratch, least_gap)) {
        computed[index] = false;
        continue;
      }
      for (int i = 0; i < together; i += 2) {
        for (int side = 0; side < 2; ++side) soften(quads, p.value_dim, panels[start + i + side], scratch[i + side]);
        add_values(kv, block, quads, p.value_dim, scratch + i, panels + start + i);
      }
    }
  }
  for (int i = 0; i < count; ++i) {
    if (!finish_panel(p, kv.v_mean(kv_head), t, t.first + i * kLanes, panels[i])) return false;
  }
  return true;
}

inline Status attend(const Problem& p) {
  KeyValues kv(p);
  ask_for_large_pages(p.out.data, sizeof(float) * p.batch * p.heads * p.queries * p.value_dim);
  std::atomic<bool> finite{true};
  const int64_t kv_heads = p.batch * p.kv_heads, tasks = p.query_blocks.count;
  parallel_for(2 * kv_heads, p.threads, [&](int64_t task) { kv.find_mean(task / 2, task % 2); });
  parallel_for(kv_heads * kv.blocks, p.threads, [&](int64_t task) {
    if (!kv.fill(task / kv.blocks, task % kv.blocks)) finite = false;
  });
  parallel_for(p.batch * p.heads * tasks, p.threads, [&](int64_t task) {
    const int64_t head = task / tasks, block = task % tasks, *starts = p.query_blocks.starts + block;
    if (finite && !attend_queries(p, kv, {head / p.heads, head % p.heads, block, starts[0], starts[1]})) finite = false;
  });
  return finite ? kDone : kNotFinite;
}
