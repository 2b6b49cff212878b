// Splitting a loop over threads. OpenMP lets the kernels share torch's pool, not compete with it.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "../common/base.h"
#include "operations.h"

namespace heterps::cpu {

constexpr int kLineBytes = 64;

// Below this many items for each of two threads, waking them costs more than it saves.
// The sanitizers' builds lower it, so that small tests take the threads' paths.
#ifndef HPS_GRAIN
#define HPS_GRAIN 2048
#endif
constexpr i64 kGrain = HPS_GRAIN;

// How many items ahead to prefetch: enough to cover a miss to memory at a few ns an item.
constexpr i64 kAhead = 24;

// The same for a step's rows and gradients, which some CPUs can fetch at twice that pace.
constexpr i64 kRowsAhead = 64;

// In a pool of this size or more, the calling thread takes no share. That costs the kernels less
// than it saves Python, whose code and objects then stay in the caller's cache.
constexpr int kSparesCaller = 12;

// A region wakes the whole pool, so once the work repays that, smaller shares cost nothing more.
inline int threads_for(const Context& context, i64 items) {
  const int most = context.threads - (context.threads >= kSparesCaller);
  return items < 2 * kGrain ? 1 : (int)least<i64>(8 * items / kGrain, most);
}

// Unlike a vector it is not cleared, which one thread would do while the others wait.
template <class T>
std::unique_ptr<T[]> scratch(i64 count) {
  return std::unique_ptr<T[]>(new T[count]);
}

#ifdef __x86_64__
// The variable that keeps torch's kernels to the baseline instructions does the same for these.
inline bool uses_avx2() {
  static const bool uses = [] {
    const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
    return __builtin_cpu_supports("avx2") && !(limit && !strcmp(limit, "default"));
  }();
  return uses;
}

// The body again, compiled for wider registers. It gives the same bits, since the compiler may
// neither fuse nor reorder floating-point operations. (target_clones crashes GCC 13 here.)
template <class Body>
__attribute__((flatten, target("avx2,f16c,prfchw"))) void run_avx2(const Body& body, i64 part) {
  body(part);
}
#endif

template <class Body>
__attribute__((noinline)) void run_part(const Body& body, i64 part) {
#ifdef __x86_64__
  if (uses_avx2()) return run_avx2(body, part);
#endif
  body(part);
}

// Calls body(part) for each part, on `threads` of the context's. The body must not throw.
//
// A thread begins with its own share of the parts, whose data it is likely to have cached from the
// loop before, and then helps with the others' shares.
template <class Body>
void for_parts(const Context& context, int threads, i64 parts, Body body) {
  if (threads == 1) {  // It must not enter OpenMP, whose pool does not survive a fork.
    for (i64 part = 0; part < parts; ++part) run_part(body, part);
    return;
  }
  struct alignas(kLineBytes) Share {
    std::atomic<i64> next;  // Relaxed: it only hands out numbers.
    i64 end;
  };
  std::vector<Share> shares(threads);
  for (int t = 0; t < threads; ++t) {
    shares[t].next.store(parts * t / threads, std::memory_order_relaxed);
    shares[t].end = parts * (t + 1) / threads;
  }
  // Always the whole pool: for a smaller team libgomp ends threads, and must start them again.
  // The caller is the last to get a share.
#pragma omp parallel num_threads(context.threads)
  if (const int me = omp_get_num_threads() - 1 - omp_get_thread_num(); me < threads) {
    // With one part each there is nothing to take over, unless OpenMP gave fewer threads.
    const bool helps = parts > threads || omp_get_num_threads() < threads;
    for (int t = 0; t < (helps ? threads : 1); ++t) {
      Share& share = shares[(me + t) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const i64 part = share.next.fetch_add(1, std::memory_order_relaxed);
        if (part < share.end) run_part(body, part);
      }
    }
  }
}

// Calls body(part, begin, end) on one range of [0, count) for each thread.
template <class Body>
void for_shares(const Context& context, int threads, i64 count, Body body) {
  for_parts(context, threads, threads,
            [&](i64 part) { body(part, count * part / threads, count * (part + 1) / threads); });
}

// Several a thread, since bags and segments are uneven, but few, since each starts unprefetched.
inline i64 parts_for(int threads) { return threads == 1 ? 1 : 4 * threads; }

// Calls body(begin, end) on ranges that cover [0, count). `work` is the total cost in items.
template <class Body>
void for_ranges(const Context& context, i64 count, i64 work, Body body) {
  const int threads = threads_for(context, work);
  const i64 parts = parts_for(threads);
  for_parts(context, threads, parts,
            [&](i64 part) { body(count * part / parts, count * (part + 1) / parts); });
}

template <class Body>
void for_items(const Context& context, i64 count, Body body) {
  for_ranges(context, count, count, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) body(i);
  });
}

// `once` is for a line that is read once, and so should not push others out of the caches.
template <bool once = false>
HPS_FN void prefetch(const void* at) {
  __builtin_prefetch(at, 0, once ? 0 : 2);
  asm volatile("");  // GCC deletes a loop that does nothing but prefetch.
}

template <bool once = false>
HPS_FN void prefetch(const void* at, i64 bytes) {
  // The hardware follows a longer row by itself.
  const uintptr_t end = (uintptr_t)at + std::min<i64>(bytes, 512);
  uintptr_t line = (uintptr_t)at & -kLineBytes;
  do {
    prefetch<once>((const void*)line);
  } while ((line += kLineBytes) < end);
}

HPS_FN void prefetch_to_write(const void* at, i64 bytes = 1) {
  for (i64 done = 0; done < std::min<i64>(bytes, 512); done += kLineBytes) {
    __builtin_prefetch((const char*)at + done, 1);
    asm volatile("");
  }
}

}  // namespace heterps::cpu
