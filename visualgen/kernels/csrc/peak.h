// Loops that never leave the registers. No kernel can be faster, so benchmarks give their speed as a share of these.

#if defined(PORTABLE)  // its vectors may be wider than any register
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+m"(x))
#elif defined(__x86_64__)
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+w"(x))
#endif

constexpr int kChains = 12;  // independent sums, enough to hide the latency of each

// Each returns its number of operations, of which a multiply-add is two.
inline int64_t spin_floats(int64_t rounds) {
  Floats sums[kChains] = {}, factor = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) {
      KEEP_IN_REGISTER(factor);  // or the compiler would multiply only once
      sums[i] += factor * factor;
      KEEP_IN_REGISTER(sums[i]);
    }
  }
  return rounds * kChains * kLanes * 2;
}

inline int64_t spin_codes(int64_t rounds) {
  Sums sums[kChains] = {};
  Quads codes = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) {
      KEEP_IN_REGISTER(codes);
      sums[i] = add_products(sums[i], codes, codes);
      KEEP_IN_REGISTER(sums[i]);
    }
  }
  return rounds * kChains * kLanes * 8;
}

inline int64_t spin(bool in_int8, int64_t rounds, int64_t threads) {
  std::atomic<int64_t> operations{0};
  parallel_for(threads, threads, [&](int64_t) { operations += in_int8 ? spin_codes(rounds) : spin_floats(rounds); });
  return operations;
}
