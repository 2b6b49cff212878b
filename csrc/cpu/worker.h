// A thread that runs operations in their order. It never needs the interpreter's lock, and so works
// while an event loop does.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace heterps::cpu {

class Worker {
 public:
  Worker() : thread_([this] { work(); }) {}
  ~Worker() {
    add(nullptr);
    thread_.join();
  }

  // The task must not throw.
  void add(std::function<void()> task) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    added_.notify_one();
  }

 private:
  void work() {
    while (const auto task = next()) task();
  }

  std::function<void()> next() {
    std::unique_lock<std::mutex> lock(mutex_);
    added_.wait(lock, [this] { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::function<void()>> tasks_;
  std::thread thread_;  // Last, so that it starts when the rest is ready.
};

}  // namespace heterps::cpu
