// The plain C interface, and the run-time choice of instruction set.
#include <new>

#include "problem.h"

extern "C" int visualgen_has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return 0;
#endif
}

extern "C" int visualgen_int8_attention(const Problem* problem, [[maybe_unused]] int use_avx2) {
  try {
#if defined(__x86_64__)
    if (use_avx2 && visualgen_has_avx2()) return attend_avx2(*problem);
#endif
    return attend_portable(*problem);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}
