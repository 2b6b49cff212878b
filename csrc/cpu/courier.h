// A thread that runs operations in their order. It never needs the interpreter's lock, and so works
// while an event loop does.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace heterps::cpu {

class Courier {
 public:
  Courier() : thread_([this] { work(); }) {}
  ~Courier() {
    add(nullptr);
    thread_.join();
  }

  // The errand must not throw.
  void add(std::function<void()> errand) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      errands_.push_back(std::move(errand));
    }
    added_.notify_one();
  }

 private:
  void work() {
    while (const auto errand = next()) errand();
  }

  std::function<void()> next() {
    std::unique_lock<std::mutex> lock(mutex_);
    added_.wait(lock, [this] { return !errands_.empty(); });
    auto errand = std::move(errands_.front());
    errands_.pop_front();
    return errand;
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::function<void()>> errands_;
  std::thread thread_;  // Last, so that it starts when the rest is ready.
};

}  // namespace heterps::cpu
