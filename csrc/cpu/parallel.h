// Splitting a loop over threads. OpenMP lets the kernels share torch's pool, not compete with it.
#pragma once

#include <algorithm>

#include "../common/base.h"

namespace heterps::cpu {

struct Context {
  int threads;
  int dim;
};

constexpr int kMaxDim = 4096;

// Below this many items a thread, waking it costs more than it saves.
constexpr i64 kGrain = 2048;

// How many items ahead to prefetch: enough to cover a miss to memory at a few ns an item.
constexpr i64 kAhead = 24;

inline int threads_for(const Context& context, i64 items) {
  return (int)std::clamp<i64>(items / kGrain, 1, context.threads);
}

// Calls body(part) for each part, on that many threads. The body must not throw.
template <class Body>
void for_parts(int parts, Body body) {
  // One part must not enter OpenMP, whose pool does not survive a fork.
  if (parts == 1) return body(0);
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part);
}

#ifdef __x86_64__
// The body again, compiled for wider registers. It gives the same bits, since the compiler may
// neither fuse nor reorder floating-point operations. (target_clones crashes GCC 13 here.)
template <class Body>
__attribute__((flatten, target("avx2"))) void run_avx2(const Body& body, i64 begin, i64 end) {
  body(begin, end);
}
#endif

template <class Body>
void run_range(const Body& body, i64 begin, i64 end) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_avx2(body, begin, end);
#endif
  body(begin, end);
}

// Calls body(begin, end) on ranges that cover [0, count). `work` is the total cost in items.
template <class Body>
void for_ranges(const Context& context, i64 count, i64 work, Body body) {
  const int threads = threads_for(context, work);
  if (threads == 1) return run_range(body, 0, count);
  const i64 ranges = threads * 8;  // Several a thread, since bags and segments are uneven.
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1)
  for (i64 r = 0; r < ranges; ++r) run_range(body, count * r / ranges, count * (r + 1) / ranges);
}

template <class Body>
void for_items(const Context& context, i64 count, Body body) {
  for_ranges(context, count, count, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) body(i);
  });
}

// `once` is for a line that is read once, and so should not push others out of the caches.
template <bool once = false>
HPS_FN void prefetch(const void* at, i64 bytes) {
  // The hardware follows a longer row by itself.
  for (i64 line = 0; line < std::min<i64>(bytes, 512); line += 64) {
    __builtin_prefetch((const char*)at + line, 0, once ? 0 : 2);
    asm volatile("");  // GCC deletes a loop that does nothing but prefetch.
  }
}

}  // namespace heterps::cpu
