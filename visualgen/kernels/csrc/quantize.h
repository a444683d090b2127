// Turning float32 into 8-bit codes.
//
// A "line" is one side of a dot product: a query or a key along its channels, or a row of P or a
// channel of V along the keys. Lines lie side by side, one to a lane, so nothing ever sums
// across lanes. Four consecutive terms of a line make a quad.
//
// Without a dot-product instruction, summing in 16 bits is what makes the kernel fast. Terms 0 and 1
// of each quad go to one sum, and terms 2 and 3 to another; a run of terms puts at most 64 in each.
// If those codes have an L2 norm of at most 181 on both sides, Cauchy-Schwarz keeps the sum within
// 181^2 < 2^15, and wrapping on the way there does no harm. Sums of 32 bits need no such limit.
constexpr bool kShortSums = std::is_same_v<Sums, Pairs>;
constexpr int kMaxDim = 256;

// A shorter run leaves room for larger codes. Scores need that most, as softmax magnifies their error.
constexpr int kScoreQuads = kShortSums ? 16 : kMaxDim / 4, kValueQuads = kLargestBlock / 4;  // the length of a run, in each product
constexpr float kNormLimit = 176.9f;    // rounding 64 terms adds at most sqrt(64) / 2 = 4
constexpr float kRounder = 12582912.f;  // adding 1.5 x 2^23 leaves the nearest integer in the low bits

inline Floats splat(float x) { return x - Floats{}; }
inline Quads splat_quad(uint32_t x) { return x + Quads{}; }
inline Floats magnitude(Floats x) { return (Floats)((Quads)x & 0x7fffffff); }
inline Floats to_floats(Sums sums) { return __builtin_convertvector(widen(sums), Floats); }

inline Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// What to multiply a line by, given that its largest term is 1 and its worst sum of squares.
inline Floats gain_for(Floats squares, float largest_code) {
  if (!kShortSums) return splat(largest_code);
  return 1 / square_root(maximum(squares * (1 / (kNormLimit * kNormLimit)), splat(1 / (largest_code * largest_code))));
}

inline Quads pack(const Floats* terms, Floats gain, float offset) {
  Quads quad = {};
  for (int i = 0; i < 4; ++i) quad |= ((Quads)(terms[i] * gain + (kRounder + offset)) & 0xff) << (8 * i);
  return quad;
}

// The same for terms that are never negative. Then nothing lies above a code but 2^23's exponent, which shifts out.
inline Quads pack_positive(const Floats* terms, Floats gain) {
  Quads quad = (Quads)(terms[0] * gain + 8388608.f) & 0xff;
  for (int i = 1; i < 4; ++i) quad |= (Quads)(terms[i] * gain + 8388608.f) << (8 * i);
  return quad;
}

// Writes round(term / step) + offset, and returns each line's step: NaN if a term is not finite.
inline Floats quantize(const Floats* terms, int quads, int run_quads, float largest_code, float offset, Quads* codes) {
  Floats largest = splat(1e-30f);
  for (int i = 0; i < 4 * quads; i += 2) largest = maximum(largest, maximum(magnitude(terms[i]), magnitude(terms[i + 1])));
  const Floats unit = 1 / largest;  // squares of the raw terms could overflow
  Floats worst = {}, poison = {};
  for (int start = 0; start < quads; start += run_quads) {
    Floats squares[4] = {};
    for (int quad = start; quad < std::min(quads, start + run_quads); ++quad) {
      for (int i = 0; i < 4; ++i) {
        const Floats term = terms[4 * quad + i] * unit;
        squares[i] += term * term;
      }
    }
    worst = maximum(worst, maximum(squares[0] + squares[1], squares[2] + squares[3]));
    poison += 0 * (squares[0] + squares[1] + squares[2] + squares[3]);  // maximum() drops NaN
  }
  const Floats gain = gain_for(worst, largest_code) * unit;
  for (int quad = 0; quad < quads; ++quad) codes[quad] = pack(terms + 4 * quad, gain, offset);
  return 1 / gain + poison;
}

inline Floats load(const float* source, int count) {
  Floats x = {};
  if (count >= kLanes) {  // a copy of fixed size is one instruction
    std::memcpy(&x, source, sizeof x);
  } else {
    std::memcpy(&x, source, sizeof(float) * count);
  }
  return x;
}

inline void store(float* target, Floats x, int count) {
  if (count >= kLanes) {
    std::memcpy(target, &x, sizeof x);
  } else {
    std::memcpy(target, &x, sizeof(float) * count);
  }
}

// Lays up to kLanes rows side by side, less `centre`. What is missing is zero.
inline void gather_rows(const float* first, int64_t stride, int64_t rows, int dim, const float* centre, Floats* terms) {
  for (int d = 0; d < dim; d += kLanes) {
    const Floats middle = load(centre + d, kLanes);
    if (rows >= kLanes && d + kLanes <= dim) {  // the usual case, without a branch for each row
      for (int row = 0; row < kLanes; ++row) terms[d + row] = load(first + row * stride + d, kLanes) - middle;
    } else {
      for (int row = 0; row < kLanes; ++row) {
        terms[d + row] = row < rows ? load(first + row * stride + d, dim - d) - middle : Floats{};
      }
    }
    transpose(terms + d);
  }
}

inline bool any_nan(Floats x) {
  bool found = false;
  for (int lane = 0; lane < kLanes; ++lane) found |= x[lane] != x[lane];
  return found;
}
