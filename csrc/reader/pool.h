// Memory for blocks of rows, which one thread makes and another frees.
//
// malloc keeps a heap for each thread, and each of those grows to its own peak. Fresh mappings
// would cost a page fault for every few rows. So freed blocks wait here, for whichever thread comes
// next.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <new>
#include <vector>

namespace heterps::reader {

class Pool {
 public:
  static Pool& shared() {
    static Pool* const pool = new Pool;  // Never destroyed: arrays may outlive the statics.
    return *pool;
  }

  void* take(size_t bytes) {
    if (bytes < kSmallest) return ::operator new(bytes);
    bytes = rounded(bytes);
    {
      const std::lock_guard lock(mutex_);
      const auto fits = [&](const Block& block) { return block.bytes == bytes; };
      if (const auto found = std::find_if(free_.rbegin(), free_.rend(), fits);
          found != free_.rend()) {
        void* const memory = found->memory;
        free_.erase(std::next(found).base());
        waiting_ -= bytes;
        return memory;
      }
    }
    return map(bytes);
  }

  void give(void* memory, size_t bytes) {
    if (bytes < kSmallest) return ::operator delete(memory);
    const std::lock_guard lock(mutex_);
    free_.push_back({memory, rounded(bytes)});
    for (waiting_ += rounded(bytes); waiting_ > kMostWaiting; free_.pop_front()) {
      munmap(free_.front().memory, free_.front().bytes);
      waiting_ -= free_.front().bytes;
    }
  }

 private:
  static constexpr size_t kSmallest = 64 << 10, kHugePage = 2 << 20;
  // Enough for all that a run with the default window has in flight to come back at once.
  static constexpr size_t kMostWaiting = 384 << 20;

  struct Block {
    void* memory;
    size_t bytes;
  };

  Pool() {
    const auto unlock = [] { shared().mutex_.unlock(); };
    pthread_atfork([] { shared().mutex_.lock(); }, unlock, unlock);
  }

  // A shuffled batch reads all over a window, so it pays to have huge pages, which must be aligned.
  static void* map(size_t bytes) {
    const size_t slack = bytes < kHugePage ? 0 : kHugePage;
    void* const mapped =
        mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    if (!slack) return mapped;
    const size_t before = -(size_t)mapped % kHugePage;
    char* const memory = (char*)mapped + before;
    if (before) munmap(mapped, before);
    munmap(memory + bytes, slack - before);
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
  }

  // Four sizes for each doubling, so that blocks of about the same size can swap. All are whole
  // pages of up to 64 KiB.
  static size_t rounded(size_t bytes) {
    const size_t step = std::max(size_t{1} << (61 - __builtin_clzll(bytes)), kSmallest);
    return (bytes + step - 1) / step * step;
  }

  std::mutex mutex_;
  std::deque<Block> free_;
  size_t waiting_ = 0;
};

template <class T>
struct Pooled {
  using value_type = T;
  Pooled() = default;
  template <class Other>
  Pooled(const Pooled<Other>&) {}

  T* allocate(size_t count) { return (T*)Pool::shared().take(count * sizeof(T)); }
  void deallocate(T* memory, size_t count) { Pool::shared().give(memory, count * sizeof(T)); }
  void construct(T*) {}  // resize() writes no zeros.
  bool operator==(const Pooled&) const { return true; }
  bool operator!=(const Pooled&) const { return false; }
};

template <class T>
using Buffer = std::vector<T, Pooled<T>>;

}  // namespace heterps::reader
