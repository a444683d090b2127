// One tile of queries against one block of keys: the scores, their softmax, and P times V.

constexpr int kTileQueries = 2 * kLanes;
constexpr int kNarrow = kLanes == 16 ? 8 : 4;  // lines that meet a tile at once; their sums stay in registers
constexpr float kLog2E = 1.44269504f, kLowest = -3e38f;
constexpr float kMostLag = 4;  // the sums so far are scaled down only when a peak has risen by more

// 2^x for x < 128. The rough form errs by 0.2%, half a step of the largest code.
template <bool kRough>
inline Floats exp2_of(Floats x) {
  x = maximum(x, splat(-60));
  const Floats whole = x + kRounder, f = x - (whole - kRounder);
  const Floats power = kRough ? 1 + f * (0.70294f + f * 0.23986f)
                              : 1 + f * (0.693147f + f * (0.240222f + f * (0.0555072f + f * (0.00967126f + f * 0.00133358f))));
  return (Floats)((Quads)power + ((Quads)whole << 23));
}

// The inner loop of both products: two panels of unsigned lines times kNarrow signed ones.
// `narrow` points at the first of those. By default they are neighbouring lanes of a panel.
inline void multiply(const Quads* left, const Quads* right, const uint32_t* narrow, int quads, Sums (&sums)[kNarrow][2],
                     int64_t quad_stride = kLanes, int64_t line_stride = 1) {
#pragma GCC unroll 4
  for (int quad = 0; quad < quads; ++quad) {
#pragma GCC unroll 8
    for (int i = 0; i < kNarrow; ++i) {
      const Quads codes = splat_quad(narrow[quad * quad_stride + i * line_stride]);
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
  Floats peak;           // the largest score
  Floats base, total;    // a score at most kMostLag below the peak, and the sum of 2^(score - base)
  Floats out[kMaxDim];   // V summed with those same weights
};

// A panel against the block at hand.
struct Scratch {
  Floats scores[kLargestBlock];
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
      multiply(panels[0].q + start, panels[1].q + start, codes, run + 1 < kRuns ? kScoreQuads : kv.quads - start, sums);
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

constexpr decltype(&find_scores<1>) kFindScores[] = {
    find_scores<1>, find_scores<std::min(2, kMaxRuns)>, find_scores<std::min(3, kMaxRuns)>, find_scores<kMaxRuns>};

// Scores to P's codes. Each block has its own scale, so a faint block keeps all its bits.
inline void soften(int quads, int value_dim, Panel& panel, Scratch& s) {
  const Floats block_peak = s.peak;
  Floats squares[2] = {};
  for (int quad = 0; quad < quads; ++quad) {
    Floats weights[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      weights[i] = exp2_of<true>(s.scores[4 * quad + i] - block_peak);
      if (kShortSums) s.scores[4 * quad + i] = weights[i], squares[i / 2] += weights[i] * weights[i];
    }
    if (!kShortSums) s.p[quad] = pack_positive(weights, splat(kLargestPositive));  // this gain is known beforehand
  }
  const Floats gain = gain_for(maximum(squares[0], squares[1]), kLargestPositive);
  Sums total = {};  // of the rounded codes, so that the weights still add up to exactly one
  for (int quad = 0; quad < quads; ++quad) {
    if (kShortSums) s.p[quad] = pack_positive(s.scores + 4 * quad, gain);
    total = add_products(total, s.p[quad], splat_quad(0x01010101));
  }
  panel.peak = maximum(panel.peak, block_peak);
  const Floats lag = maximum(panel.peak - panel.base, splat(kMostLag)), usual = splat(kMostLag);
  if (std::memcmp(&lag, &usual, sizeof lag) != 0) {
    const Floats fade = exp2_of<false>(panel.base - panel.peak);
    for (int d = 0; d < value_dim; ++d) panel.out[d] *= fade;
    panel.total *= fade;
    panel.base = panel.peak;
  }
  s.p_step = exp2_of<false>(block_peak - panel.base) / gain;
  panel.total += to_floats(total) * s.p_step;
}

inline void add_values(const KeyValues& kv, const Block& block, int quads, int value_dim, const Scratch* scratch, Panel* panels) {
  for (int d = 0; d < value_dim; d += kNarrow) {
    const int panel = d / kLanes, lane = d % kLanes;
    Sums sums[kNarrow][2] = {};
    multiply(scratch[0].p, scratch[1].p, (const uint32_t*)(block.v + panel * kv.key_quads) + lane, quads, sums);
#pragma GCC unroll 16
    for (int n = 0; n < 2 * kNarrow; ++n) {
      const int i = n / 2, side = n % 2;
      panels[side].out[d + i] += to_floats(sums[i][side]) * (block.v_step[panel][lane + i] * scratch[side].p_step);
    }
  }
}
