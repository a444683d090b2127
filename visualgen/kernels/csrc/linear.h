// A linear layer on INT8 weights, with the input rounded on the way in and the scales applied on the way out.
//
// Each token has a scale for every run of kRun channels, so an outlier spoils only its own run. The weights are
// plain rows of codes, which keep the norm limit of quantize.h in each run.

constexpr int kRunQuads = kRun / 4;
constexpr int kTaskTiles = 128 / kTileQueries, kTaskRows = 128;  // a task's tokens and weights share the second cache

// One run of a tile of tokens.
struct Run {
  Quads codes[2][kRunQuads];
  Floats step[2];
};

inline void round_tokens(const Linear& p, int64_t tile, Run* runs) {
  static constexpr float kNoCentre[kRun] = {};
  for (int side = 0; side < 2; ++side) {
    const int64_t token = tile * kTileQueries + side * kLanes;
    for (int64_t channel = 0; channel < p.inputs; channel += kRun) {
      Floats terms[kRun];
      Run& run = runs[channel / kRun];
      gather_rows(p.x + std::min(token, p.tokens - 1) * p.inputs + channel, p.inputs, p.tokens - token, kRun, kNoCentre, terms);
      run.step[side] = quantize(terms, kRunQuads, kRunQuads, kQueryOffset - 1, kQueryOffset, run.codes[side]);
    }
  }
}

// For each run of a row of weights, the starting sum that cancels kQueryOffset.
inline void find_undo(const int8_t* row, int64_t runs, uint32_t* undo) {
  for (int64_t run = 0; run < runs; ++run) {
    Sums sums = {};
    for (int start = 0; start < kRun; start += sizeof(Quads)) {
      Quads codes;
      std::memcpy(&codes, row + run * kRun + start, sizeof codes);
      sums = add_products(sums, splat_quad(0x01010101u * kQueryOffset), codes);
    }
    Sums total = {};
    for (int lane = 0; lane < kLanes; ++lane) total -= (Sums)splat_quad(((Quads)sums)[lane]);
    undo[run] = ((Quads)total)[0];
  }
}

// A tile of tokens times kLanes rows of weights.
inline void multiply_rows(const Linear& p, int64_t tile, const Run* runs, int64_t first_row, const uint32_t* undo) {
  const int64_t count = p.inputs / kRun;
  Floats out[2][kLanes] = {};
  for (int lane = 0; lane < kLanes; lane += kNarrow) {
    const int64_t row = first_row + lane;
    for (int64_t run = 0; run < count; ++run) {
      Sums sums[kNarrow][2];
      for (int i = 0; i < kNarrow; ++i) sums[i][0] = sums[i][1] = (Sums)splat_quad(undo[(row + i) * count + run]);
      const uint32_t* codes = (const uint32_t*)(p.codes + row * p.inputs + run * kRun);
      multiply(runs[run].codes[0], runs[run].codes[1], codes, kRunQuads, sums, 1, p.inputs / 4);
#pragma GCC unroll 16
      for (int n = 0; n < 2 * kNarrow; ++n) out[n % 2][lane + n / 2] += to_floats(sums[n / 2][n % 2]) * runs[run].step[n % 2];
    }
  }
  const Floats scales = load(p.scales + first_row, kLanes), bias = p.bias ? load(p.bias + first_row, kLanes) : Floats{};
  for (int side = 0; side < 2; ++side) {
    transpose(out[side]);
    const int64_t token = tile * kTileQueries + side * kLanes;
    for (int i = 0; i < std::min<int64_t>(kLanes, p.tokens - token); ++i) {
      store(p.out + (token + i) * p.outputs + first_row, out[side][i] * scales + bias, kLanes);
    }
  }
}

inline Status apply(const Linear& p) {
  const int64_t count = p.inputs / kRun, tiles = ceil_div(p.tokens, kTileQueries), across = ceil_div(p.outputs, kTaskRows);
  const Buffer<Quads> cells(tiles * count * sizeof(Run) / sizeof(Quads));
  Run* runs = (Run*)cells.at(0);
  std::vector<uint32_t> undo(p.outputs * count);
  parallel_for(tiles, p.threads, [&](int64_t tile) { round_tokens(p, tile, runs + tile * count); });
  parallel_for(across, p.threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < std::min(p.outputs, (task + 1) * kTaskRows); ++row) {
      find_undo(p.codes + row * p.inputs, count, &undo[row * count]);
    }
  });
  parallel_for(ceil_div(tiles, kTaskTiles) * across, p.threads, [&](int64_t task) {
    const int64_t first_tile = task / across * kTaskTiles, first_row = task % across * kTaskRows;
    for (int64_t tile = first_tile; tile < std::min(tiles, first_tile + kTaskTiles); ++tile) {
      for (int64_t row = first_row; row < std::min(p.outputs, first_row + kTaskRows); row += kLanes) {
        multiply_rows(p, tile, runs + tile * count, row, undo.data());
      }
    }
  });
  return kDone;
}
