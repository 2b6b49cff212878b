// Reading scattered records from a file, past the page cache.
#include <errno.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "../common/host_ops.h"
#include "parallel.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

// A disk's rate grows with the reads in flight. A thread that queues this many in one call of
// Linux's AIO spends less on each than threads that sleep through one read at a time.
constexpr i64 kQueueDepth = 64;
constexpr i64 kLeastReadsAThread = 8;

// One read, of the records from `begin` up to `end`.
struct Read {
  i64 begin, end, start, bytes;
};

// The operation, with the steps that make one read.
struct RecordReader : ReadRecordsOp {
  i64 first_block(i64 i) const { return offsets[i] / kDiskBlock * kDiskBlock; }
  i64 end_block(i64 i) const {
    return ceil_div(offsets[i] + record_bytes, kDiskBlock) * kDiskBlock;
  }

  // Records in the same or neighbouring blocks share a read.
  Read first_read(i64 begin, i64 end) const {
    const i64 start = first_block(begin);
    i64 next = begin + 1;
    while (next < end && first_block(next) <= end_block(next - 1) &&
           end_block(next) - start <= buffer_bytes) {
      ++next;
    }
    return {begin, next, start, end_block(next - 1) - start};
  }

  void fail(i64 number) const { __atomic_store_n(error, number, __ATOMIC_RELAXED); }

  // The buffer has `done` bytes of the read already.
  void finish(const Read& read, char* buffer, i64 done = 0) const {
    while (done < read.bytes) {
      const i64 got = pread(descriptor, buffer + done, read.bytes - done, read.start + done);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return fail(got ? errno : ENODATA);
      done += got;
    }
    for (i64 i = read.begin; i < read.end; ++i) {
      memcpy(to + entries[i] * record_bytes, buffer + offsets[i] - read.start, record_bytes);
    }
  }
};

// One thread's reads. The threads take `share` records at a time.
struct Reads {
  const RecordReader& op;
  i64* taken;
  i64 share, begin = 0, end = 0;

  bool next(Read& read) {
    if (begin == end) {
      begin = least(atomic_add(taken, share), op.count);
      end = least(begin + share, op.count);
    }
    if (begin == end) return false;
    begin = (read = op.first_read(begin, end)).end;
    return true;
  }
};

// An AIO context. Destroying one takes tens of milliseconds, so idle ones are kept.
class Queue {
 public:
  Queue() {
    const std::lock_guard<std::mutex> held(lock_);
    if (process_ != getpid()) idle_count_ = 0, process_ = getpid();  // A fork inherits none.
    if (idle_count_) context_ = idle_[--idle_count_];
    else if (syscall(SYS_io_setup, kQueueDepth, &context_)) context_ = 0;
  }
  Queue(const Queue&) = delete;
  ~Queue() {
    const std::lock_guard<std::mutex> held(lock_);
    if (context_ && idle_count_ < std::size(idle_)) idle_[idle_count_++] = context_;
    else if (context_) syscall(SYS_io_destroy, context_);
  }
  explicit operator bool() const { return context_; }

  // A read that cannot be queued, or that falls short, is made the plain way.
  void run(Reads reads, char* buffers, i64 depth) {
    const RecordReader& op = reads.op;
    Read flying[kQueueDepth];
    iocb blocks[kQueueDepth], *batch[kQueueDepth];
    io_event events[kQueueDepth];
    i64 free[kQueueDepth], free_count = 0;
    while (free_count < depth) free[free_count] = free_count, ++free_count;
    auto land = [&](i64 at, bool whole) {
      op.finish(flying[at], buffers + at * op.buffer_bytes, whole ? flying[at].bytes : 0);
      free[free_count++] = at;
    };
    while (true) {
      i64 count = 0;
      while (free_count && reads.next(flying[free[free_count - 1]])) {
        const i64 at = free[--free_count];
        iocb& block = *(batch[count++] = blocks + at) = {};
        block.aio_data = at, block.aio_lio_opcode = IOCB_CMD_PREAD;
        block.aio_fildes = op.descriptor, block.aio_buf = (u64)(buffers + at * op.buffer_bytes);
        block.aio_nbytes = flying[at].bytes, block.aio_offset = flying[at].start;
      }
      if (!count && free_count == depth) return;
      const i64 sent = count ? syscall(SYS_io_submit, context_, count, batch) : 0;
      for (i64 k = std::max<i64>(sent, 0); k < count; ++k) land(batch[k]->aio_data, false);
      const i64 wanted = ceil_div<i64>(depth - free_count, 4);
      if (!wanted) continue;
      const i64 got = syscall(SYS_io_getevents, context_, wanted, depth, events, nullptr);
      if (got < 0 && errno != EINTR) {
        op.fail(errno);
        syscall(SYS_io_destroy, std::exchange(context_, 0));  // It waits for the reads in flight.
        return;
      }
      for (i64 k = 0; k < got; ++k) {
        land(events[k].data, events[k].res == flying[events[k].data].bytes);
      }
    }
  }

 private:
  aio_context_t context_ = 0;
  static inline std::mutex lock_;
  static inline aio_context_t idle_[16];
  static inline size_t idle_count_ = 0;
  static inline pid_t process_ = 0;
};

// Not OpenMP's threads: asking it for more than torch does would rebuild its pool each time.
void read_records(const Context&, const ReadRecordsOp& given) {
  const RecordReader op = {given};
  const i64 depth = op.queued && Queue() ? least(kQueueDepth, op.buffer_count) : 1;
  const i64 most = op.buffer_count / depth;
  const i64 threads = std::clamp<i64>(op.count / depth / kLeastReadsAThread, 1, most);
  const i64 share = std::clamp<i64>(op.count / threads / 8, 1, 128);
  i64 taken = 0;
  auto work = [&](i64 thread) {
    Reads reads = {op, &taken, share};
    char* buffers = op.buffers + thread * depth * op.buffer_bytes;
    if (depth > 1) {
      if (Queue queue; queue) return queue.run(reads, buffers, depth);
    }
    for (Read read; reads.next(read);) op.finish(read, buffers);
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

}  // namespace

std::optional<Operation> find_host_disk_operation(const Request& request) {
  HPS_OFFER(read_records)
  return std::nullopt;
}

}  // namespace heterps::cpu
