// What the two paths with 512-bit x86 vectors share.

inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

// Sixteen vectors as a 16x16 matrix. Each round of interleaving moves one bit from row index to column index.
inline void transpose(Floats* rows) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Floats mixed[16];
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
    }
    for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}
