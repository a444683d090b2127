// K and V, quantized once per call and shared by all the query heads of a group.

constexpr int kMaxRuns = kMaxDim / 4 / kScoreQuads;
constexpr int kQueryOffset = (kLargestPositive + 1) / 2;  // the instruction wants one side unsigned, so Q is shifted up

// One block of keys of one head. A "panel" is kLanes lines.
struct Block {
  Quads* k;         // [key panel][quad]
  Quads* k_undo;    // [key panel][run]: sums start here, which cancels kQueryOffset
  Floats* k_step;   // [key panel]
  Quads* v;         // [channel panel][key quad]
  Floats* v_step;   // [channel panel]
  int keys;
};

class KeyValues {
 public:
  const int quads, runs, v_panels, k_panels, key_quads;  // the last two are those of the largest block
  const int64_t blocks;

  explicit KeyValues(const Problem& p)
      : quads(ceil_div(p.dim, 4)),
        runs(ceil_div(quads, kScoreQuads)),
        v_panels(ceil_div(p.value_dim, kLanes)),
        k_panels(ceil_div(largest(p.key_blocks), kLanes)),
        key_quads(k_panels * kLanes / 4),
        blocks(p.key_blocks.count),
        p_(p),
        cells_per_block_(k_panels * (quads + runs + 1) + v_panels * (key_quads + 1)),
        cells_(p.batch * p.kv_heads * blocks * cells_per_block_),
        means_(p.batch * p.kv_heads * 2 * kMaxDim) {}

  // `head` counts KV heads across the whole batch.
  const float* k_mean(int64_t head) const { return &means_[2 * head * kMaxDim]; }
  const float* v_mean(int64_t head) const { return k_mean(head) + kMaxDim; }

  Block block(int64_t head, int64_t index) const {
    Quads* k = cells_.at((head * blocks + index) * cells_per_block_);
    Quads* k_undo = k + k_panels * quads;
    Quads* k_step = k_undo + k_panels * runs;
    Quads* v = k_step + k_panels;
    return {k, k_undo, (Floats*)k_step, v, (Floats*)(v + v_panels * key_quads), p_.key_blocks.size(index)};
  }

  // Softmax ignores a shift of K, and a shift of V is added back, so both can spend their codes on what varies.
  void find_mean(int64_t head, bool of_values) {
    if (!of_values && !p_.smooth_k) return;
    const View& view = of_values ? p_.v : p_.k;
    const int dim = of_values ? p_.value_dim : p_.dim;
    double sums[kMaxDim] = {};
    for (int64_t key = 0; key < p_.keys; ++key) {
      const float* row = view.at(head / p_.kv_heads, head % p_.kv_heads, key);
      for (int d = 0; d < dim; ++d) sums[d] += row[d];
    }
    for (int d = 0; d < dim; ++d) means_[(2 * head + of_values) * kMaxDim + d] = sums[d] / p_.keys;
  }

  // Returns false if the block holds NaN or infinity.
  bool fill(int64_t head, int64_t index) const {
    const Block out = block(head, index);
    const int64_t b = head / p_.kv_heads, h = head % p_.kv_heads, first = p_.key_blocks.starts[index];
    Floats terms[kMaxDim], all_steps = {};
    for (int panel = 0; panel * kLanes < out.keys; ++panel) {
      const int key = panel * kLanes;
      gather_rows(p_.k.at(b, h, first + key), p_.k.row, out.keys - key, p_.dim, k_mean(head), terms);
      Quads* codes = out.k + panel * quads;
      all_steps += out.k_step[panel] = quantize(terms, quads, kScoreQuads, 127, 0, codes);
      Sums undo[kMaxRuns] = {};
      for (int quad = 0; quad < quads; ++quad) {
        Sums& sums = undo[quad / kScoreQuads];
        sums = add_products(sums, splat_quad(0x01010101u * kQueryOffset), codes[quad]);
      }
      for (int run = 0; run < runs; ++run) out.k_undo[panel * runs + run] = (Quads)-undo[run];
    }
    for (int panel = 0; panel < v_panels; ++panel) {
      const int channel = panel * kLanes;
      const Floats mean = load(v_mean(head) + channel, kLanes);
      for (int key = 0; key < 4 * key_quads; ++key) {
        terms[key] = key < out.keys ? load(p_.v.at(b, h, first + key) + channel, p_.value_dim - channel) - mean : Floats{};
      }
      all_steps += out.v_step[panel] = quantize(terms, key_quads, kValueQuads, 127, 0, out.v + panel * key_quads);
    }
    return !any_nan(all_steps);
  }

 private:
  static int largest(const Cuts& cuts) {
    int size = 0;
    for (int64_t block = 0; block < cuts.count; ++block) size = std::max(size, cuts.size(block));
    return size;
  }

  const Problem& p_;
  const int64_t cells_per_block_;
  Buffer<Quads> cells_;
  std::vector<float> means_;
};
