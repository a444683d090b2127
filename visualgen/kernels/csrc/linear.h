// Linear layers on INT8 weights. Their input is rounded first, and can then serve several of them.
//
// Each token has a scale for every run of kRun channels, so an outlier spoils only its own run. The weights are
// plain rows of codes, which keep the norm limit of quantize.h in each run.

constexpr int kRunQuads = kRun / 4;
constexpr int kTaskTiles = 256 / kTileQueries;  // so many tiles of tokens meet kRun rows of weights, in the second cache
constexpr int kRunsTogether = 16;                // so many runs of a tile stay in the first cache

// One run of a tile of tokens. A rounded input is these, as [tile][run].
struct Run {
  Quads codes[2][kRunQuads];
  Floats step[2];
};
static_assert(sizeof(Run) == kTileQueries * kRoundedRunBytes && kRoundedTokens % kTileQueries == 0);

// kRun channels of a tile's tokens, which lie one to a lane.
using Channels = Floats[2][kRun];

inline void round_run(const Floats* terms, int side, Run& run) {
  run.step[side] = quantize(terms, kRunQuads, kRunQuads, kQueryOffset - 1, kQueryOffset, run.codes[side]);
}

// An RMS norm divides a whole token by one number, so that only has to go into its steps.
inline void round_tile(const Rounding& p, int64_t tile) {
  static constexpr float kNoCentre[kRun] = {};
  const int64_t count = p.inputs / kRun;
  Run* runs = (Run*)p.rounded + tile * count;
  for (int side = 0; side < 2; ++side) {
    const int64_t token = tile * kTileQueries + side * kLanes;
    const float* first = p.x + std::min(token, p.tokens - 1) * p.inputs;
    Floats squares[4] = {};
    for (int64_t run = 0; run < count; ++run) {
      Floats terms[kRun];
      gather_rows(first + run * kRun, p.inputs, p.tokens - token, kRun, kNoCentre, terms);
      for (int i = 0; p.norm && i < kRun; i += 4) {
        for (int j = 0; j < 4; ++j) {
          squares[j] += terms[i + j] * terms[i + j];
          terms[i + j] *= p.norm[run * kRun + i + j];
        }
      }
      round_run(terms, side, runs[run]);
    }
    if (!p.norm) continue;
    const Floats mean_square = (squares[0] + squares[1] + squares[2] + squares[3]) / float(p.inputs);
    const Floats factor = 1 / square_root(mean_square + float(p.eps));
    for (int64_t run = 0; run < count; ++run) runs[run].step[side] *= factor;
  }
}

inline void round_tokens(const Rounding& p) {
  ask_for_large_pages(p.rounded, p.tokens * p.inputs);
  parallel_for(ceil_div(p.tokens, kTileQueries), p.threads, [&](int64_t tile) { round_tile(p, tile); });
}

// For each run of each row of weights, the starting sum that cancels kQueryOffset.
inline std::vector<uint32_t> find_undo(const Linear& p, const Weights& weights) {
  const int64_t count = p.inputs / kRun;
  std::vector<uint32_t> undo(weights.codes ? p.outputs * count : 0);
  parallel_for(weights.codes ? p.outputs / kLanes : 0, p.threads, [&](int64_t panel) {
    for (int64_t run = 0; run < count; ++run) {
      Floats rows[kLanes];  // the bits of each row's sums, which the transpose lines up for adding
      for (int row = 0; row < kLanes; ++row) {
        Sums sums = {};
        for (int start = 0; start < kRun; start += sizeof(Quads)) {
          Quads codes;
          std::memcpy(&codes, weights.codes + (panel * kLanes + row) * p.inputs + run * kRun + start, sizeof codes);
          sums = add_products(sums, splat_quad(0x01010101u * kQueryOffset), codes);
        }
        rows[row] = (Floats)sums;
      }
      transpose(rows);
      Sums total = {};
      for (int lane = 0; lane < kLanes; ++lane) total -= (Sums)rows[lane];
      for (int row = 0; row < kLanes; ++row) undo[(panel * kLanes + row) * count + run] = ((Quads)total)[row];
    }
  });
  return undo;
}

// A tile of tokens times up to kRun rows of weights, with their scales and bias.
inline void multiply_rows(const Linear& p, const Weights& weights, const uint32_t* undo, int64_t tile, int64_t first_row,
                          int rows, Channels& out) {
  const int64_t count = p.inputs / kRun, row_quads = p.inputs / 4;
  const Run* runs = (const Run*)p.rounded + tile * count;
  std::memset(out, 0, sizeof out);
  for (int64_t first_run = 0; first_run < count; first_run += kRunsTogether) {
    const int64_t last_run = std::min(count, first_run + kRunsTogether);
    for (int place = 0; place < rows; place += kNarrow) {
      const int64_t row = first_row + place;
      const uint32_t* codes = (const uint32_t*)weights.codes + row * row_quads;
      for (int64_t run = first_run; run < last_run; ++run) {
        Sums sums[kNarrow][2];
        for (int i = 0; i < kNarrow; ++i) sums[i][0] = sums[i][1] = (Sums)splat_quad(undo[(row + i) * count + run]);
        multiply(runs[run].codes[0], runs[run].codes[1], codes + run * kRunQuads, kRunQuads, sums, 1, row_quads);
#pragma GCC unroll 16
        for (int n = 0; n < 2 * kNarrow; ++n) out[n % 2][place + n / 2] += to_floats(sums[n / 2][n % 2]) * runs[run].step[n % 2];
      }
    }
  }
  for (int place = 0; place < rows; ++place) {
    const float scale = weights.scales[first_row + place], bias = weights.bias ? weights.bias[first_row + place] : 0;
    for (int side = 0; side < 2; ++side) out[side][place] = out[side][place] * scale + bias;
  }
}

inline void store_rows(const Linear& p, int64_t tile, int64_t first_row, int rows, Channels& out) {
  for (int side = 0; side < 2; ++side) {
    for (int place = 0; place < rows; place += kLanes) transpose(out[side] + place);
    const int64_t token = tile * kTileQueries + side * kLanes;
    for (int i = 0; i < std::min<int64_t>(kLanes, p.tokens - token); ++i) {
      float* target = p.out + (token + i) * p.outputs + first_row;
      for (int place = 0; place < rows; place += kLanes) store(target + place, out[side][place + i], kLanes);
    }
  }
}

inline Floats silu(Floats x) { return x / (1 + exp2_of<false>(-maximum(x * kLog2E, splat(-60)))); }

inline Status apply(const Linear& p) {
  const int64_t tiles = ceil_div(p.tokens, kTileQueries), across = ceil_div(p.outputs, kRun);
  const std::vector<uint32_t> undo = find_undo(p, p.weights), gate_undo = find_undo(p, p.gate);
  ask_for_large_pages(p.out, p.tokens * p.outputs * (p.gate.codes ? 1 : sizeof(float)));
  parallel_for(ceil_div(tiles, kTaskTiles) * across, p.threads, [&](int64_t task) {
    const int64_t first_tile = task / across * kTaskTiles, first_row = task % across * kRun;
    const int rows = std::min<int64_t>(kRun, p.outputs - first_row);
    for (int64_t tile = first_tile; tile < std::min(tiles, first_tile + kTaskTiles); ++tile) {
      Channels out, gate;
      multiply_rows(p, p.weights, undo.data(), tile, first_row, rows, out);
      if (!p.gate.codes) {
        store_rows(p, tile, first_row, rows, out);
        continue;
      }
      // These outputs are one run of the next layer's input, and already lie as its rounding wants them.
      multiply_rows(p, p.gate, gate_undo.data(), tile, first_row, rows, gate);
      for (int side = 0; side < 2; ++side) {
        for (int place = 0; place < kRun; ++place) out[side][place] *= silu(gate[side][place]);
        round_run(out[side], side, ((Run*)p.out)[tile * across + task % across]);
      }
    }
  });
  return kDone;
}
