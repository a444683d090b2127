// The plain C interface, and the run-time choice of instruction set.
#include <new>

#include "problem.h"

extern "C" int visualgen_best_path() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) return kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kPortable;
}

// `path` is at most visualgen_best_path().
extern "C" int visualgen_int8_attention(const Problem* problem, [[maybe_unused]] int path) {
  try {
#if defined(__x86_64__)
    if (path == kAvx512) return attend_avx512(*problem);
    if (path == kAvx2) return attend_avx2(*problem);
#endif
    return attend_portable(*problem);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}
