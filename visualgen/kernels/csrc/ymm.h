// What the two paths with 256-bit x86 vectors share.

inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

// Eight vectors as an 8x8 matrix: swap single floats, then pairs, then halves.
inline void transpose(Floats* rows) {
  __m256 ones[8], pairs[8];
  for (int i = 0; i < 8; i += 2) {
    ones[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    ones[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  for (int half = 0; half < 8; half += 4) {
    for (int i = 0; i < 2; ++i) {
      pairs[half + 2 * i] = _mm256_shuffle_ps(ones[half + i], ones[half + i + 2], 0x44);
      pairs[half + 2 * i + 1] = _mm256_shuffle_ps(ones[half + i], ones[half + i + 2], 0xee);
    }
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(pairs[i], pairs[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(pairs[i], pairs[i + 4], 0x31);
  }
}
