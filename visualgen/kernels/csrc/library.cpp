// The plain C interface, and the run-time choice of instruction set.
#include <new>

#include "problem.h"

#if defined(HAS_NEON_PATH) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

#if defined(HAS_VNNI_PATHS)
#include <cpuid.h>

static bool has_avx_vnni() {  // clang's __builtin_cpu_supports does not know it
  unsigned a, b, c, d;
  static const bool found = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);  // cpuid is slow in a VM
  return found;
}
#endif

extern "C" int visualgen_can_take(int path) {
#if defined(HAS_VNNI_PATHS)
  if (path == kAvx512Vnni) return visualgen_can_take(kAvx512) && __builtin_cpu_supports("avx512vnni");
  if (path == kAvxVnni) return visualgen_can_take(kAvx2) && has_avx_vnni();
#endif
#if defined(__x86_64__)
  if (path == kAvx512) return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (path == kAvx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#elif defined(HAS_NEON_PATH) && defined(__ARM_FEATURE_DOTPROD)
  if (path == kNeon) return true;
#elif defined(HAS_NEON_PATH)
  if (path == kNeon) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return path == kPortable;
}

// `path` is one that this CPU can take.
static const Kernels& kernels_of([[maybe_unused]] int path) {
#if defined(HAS_VNNI_PATHS)
  if (path == kAvx512Vnni) return kAvx512VnniKernels;
  if (path == kAvxVnni) return kAvxVnniKernels;
#endif
#if defined(__x86_64__)
  if (path == kAvx512) return kAvx512Kernels;
  if (path == kAvx2) return kAvx2Kernels;
#elif defined(HAS_NEON_PATH)
  if (path == kNeon) return kNeonKernels;
#endif
  return kPortableKernels;
}

extern "C" int visualgen_int8_attention(const Problem* problem, int path) try {
  return kernels_of(path).attend(*problem);
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

extern "C" void visualgen_round(const Rounding* problem, int path) { kernels_of(path).round(*problem); }

extern "C" int visualgen_int8_linear(const Linear* problem, int path) try {
  return kernels_of(path).linear(*problem);
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

extern "C" int64_t visualgen_spin(int in_int8, int rounds, int threads, int path) {
  return kernels_of(path).spin(in_int8, rounds, threads);
}
