// A reentrant readers-writer lock that serves threads in the order in which they came.
// Its state is read and written only under the interpreter's lock.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <memory>
#include <vector>

namespace heterps::lock {

using Thread = unsigned long;  // As threading.get_ident() gives it.

inline Thread this_thread() { return (Thread)pthread_self(); }

struct Waiter {
  Waiter(Thread thread, bool shared) : thread(thread), shared(shared) { sem_init(&woken, 0, 0); }
  ~Waiter() { sem_destroy(&woken); }

  // It alone needs no interpreter's lock. It may return early.
  void sleep(std::chrono::nanoseconds most) {
    const auto end = (std::chrono::system_clock::now().time_since_epoch() + most).count();
    const timespec until = {end / 1'000'000'000, end % 1'000'000'000};
    sem_timedwait(&woken, &until);
  }

  const Thread thread;
  const bool shared;
  bool granted = false;
  sem_t woken;
};

class FairLock {
 public:
  bool is_written_by(Thread thread) const { return depth_ && writer_ == thread; }

  bool is_read_by(Thread thread) const {
    return std::find(readers_.begin(), readers_.end(), thread) != readers_.end();
  }

  // 0 if there is none.
  Thread writer() const { return depth_ ? writer_ : 0; }

  // How often the writer has entered without leaving.
  int depth() const { return depth_; }

  // How many writers have had it.
  long turns() const { return turns_; }

  bool try_acquire(Thread thread, bool shared) {
    if (is_written_by(thread)) return ++depth_;
    const bool is_next = queue_.empty() || is_read_by(thread);
    return is_next && admit(thread, shared);
  }

  // The thread has the lock once the waiter is `granted`.
  std::shared_ptr<Waiter> enqueue(Thread thread, bool shared) {
    return queue_.emplace_back(std::make_shared<Waiter>(thread, shared));
  }

  void cancel(const std::shared_ptr<Waiter>& waiter) {
    queue_.erase(std::find(queue_.begin(), queue_.end(), waiter));
    hand_over();
  }

  void release(Thread thread) {
    if (is_written_by(thread)) {
      --depth_;
    } else if (auto at = std::find(readers_.begin(), readers_.end(), thread); at != readers_.end()) {
      readers_.erase(at);
    }
    hand_over();
  }

  // A forked child has only the thread that forked. Returns false if another was the writer.
  bool keep_only(Thread thread) {
    queue_.clear();
    readers_.assign(std::count(readers_.begin(), readers_.end(), thread), thread);
    return !depth_ || writer_ == thread;
  }

 private:
  bool admit(Thread thread, bool shared) {
    if (depth_ || (!shared && !readers_.empty())) return false;
    if (shared) {
      readers_.push_back(thread);
    } else {
      writer_ = thread, depth_ = 1, ++turns_;
    }
    return true;
  }

  void hand_over() {
    while (!queue_.empty() && admit(queue_.front()->thread, queue_.front()->shared)) {
      queue_.front()->granted = true;
      sem_post(&queue_.front()->woken);
      queue_.pop_front();
    }
  }

  Thread writer_ = 0;
  int depth_ = 0;
  long turns_ = 0;
  std::vector<Thread> readers_;
  // Shared, since Python ends a daemon thread at exit without letting it leave the queue.
  std::deque<std::shared_ptr<Waiter>> queue_;
};

}  // namespace heterps::lock
