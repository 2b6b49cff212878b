// Reading scattered records from a file, past the page cache.
#pragma once

#include <errno.h>
#include <unistd.h>

#include <system_error>
#include <thread>
#include <vector>

#include "parallel.h"

namespace heterps::cpu {

constexpr i64 kDiskBlock = 4096;

// A disk's rate grows with the reads that are in flight, and the threads mostly sleep.
constexpr i64 kReadsAThread = 8;

// Copies the record at each offset to its entry of `to`. The offsets ascend.
struct ReadRecordsOp {
  i64 descriptor;
  const i64* offsets;
  const i64* entries;
  i64 count;
  char* to;
  i64 record_bytes;
  char* buffers;  // One for each thread, each of whole blocks and aligned to one.
  i64 buffer_bytes;
  i64 threads;
  i64* error;  // An errno, which starts at 0.

  i64 first_block(i64 i) const { return offsets[i] / kDiskBlock * kDiskBlock; }
  i64 end_block(i64 i) const { return ceil_div(offsets[i] + record_bytes, kDiskBlock) * kDiskBlock; }

  // Records in the same or neighbouring blocks share a read.
  void read(i64 begin, i64 end, char* buffer) const {
    while (begin < end) {
      const i64 start = first_block(begin);
      i64 next = begin + 1;
      while (next < end && first_block(next) <= end_block(next - 1) &&
             end_block(next) - start <= buffer_bytes) {
        ++next;
      }
      for (i64 done = 0, bytes = end_block(next - 1) - start; done < bytes;) {
        const i64 got = pread(descriptor, buffer + done, bytes - done, start + done);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return __atomic_store_n(error, got ? errno : ENODATA, __ATOMIC_RELAXED);
        done += got;
      }
      for (; begin < next; ++begin) {
        memcpy(to + entries[begin] * record_bytes, buffer + offsets[begin] - start, record_bytes);
      }
    }
  }
};

// Not OpenMP's threads: asking it for more than torch does would rebuild its pool each time.
inline void read_records(const Context&, const ReadRecordsOp& op) {
  const i64 threads = std::clamp<i64>(op.count / kReadsAThread, 1, op.threads);
  const i64 share = std::clamp<i64>(op.count / threads / 8, 1, 128);
  i64 taken = 0;
  auto work = [&](i64 thread) {
    for (i64 begin; (begin = atomic_add(&taken, share)) < op.count;) {
      op.read(begin, least(begin + share, op.count), op.buffers + thread * op.buffer_bytes);
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (i64 thread = 1; thread < threads; ++thread) helpers.emplace_back(work, thread);
  } catch (const std::system_error&) {  // Those that did start do all of the work.
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace heterps::cpu
