// Threads, memory and vector types. Included before any instruction set is switched on, so that the
// linker can never pick an AVX2 copy of a standard template for the portable path.
#pragma once
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>
#include <type_traits>
#include <vector>

#include "problem.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

// Vectors of 32-bit lanes. Each instruction set's file says how many, and the compiler finds the registers.
constexpr int kLanes = LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Quads = uint32_t __attribute__((vector_size(4 * kLanes)));  // four 8-bit codes in each lane
using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));  // two 16-bit sums in each lane; they may wrap

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Fresh memory costs a fault for each page. Large pages make those fewer: a layer that writes 100 MB gains a quarter.
inline void ask_for_large_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kPage = 2 << 20;
  if (std::align(kPage, kPage, start, bytes)) madvise(start, bytes / kPage * kPage, MADV_HUGEPAGE);  // only advice
#endif
}

// Uninitialised, and aligned to a whole vector even where the default target would not ask for that.
template <typename Vector>
class Buffer {
 public:
  explicit Buffer(int64_t count) : cells_(new Cell[count]) { ask_for_large_pages(cells_.get(), count * sizeof(Cell)); }
  Vector* at(int64_t index) const { return reinterpret_cast<Vector*>(cells_.get() + index); }

 private:
  struct alignas(sizeof(Vector)) Cell {
    unsigned char bytes[sizeof(Vector)];
  };
  std::unique_ptr<Cell[]> cells_;
};

// Calls work(0) to work(count - 1). No result depends on which thread takes which.
template <typename Work>
void parallel_for(int64_t count, int64_t threads, const Work& work) {
  std::atomic<int64_t> next{0};
  auto drain = [&] {
    for (int64_t task; (task = next++) < count;) work(task);
  };
#if defined(_OPENMP)  // shares torch's pool, whose idle threads would otherwise spin against ours
#pragma omp parallel num_threads(threads)
  drain();
#else
  std::vector<std::thread> helpers;
  for (int64_t i = 1; i < std::min(threads, count); ++i) helpers.emplace_back(drain);
  drain();
  for (auto& helper : helpers) helper.join();
#endif
}
