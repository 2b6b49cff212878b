// Waiting for other processes in shared memory.
#pragma once

#include <chrono>
#include <thread>

#include "../common/barrier.h"

namespace heterps::cpu {

inline i64 now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

// Returns whether done() came true before the deadline.
template <class Done>
bool wait_until(i64 deadline, Done done) {
  // A peer that runs is usually this close. After that, it may be waiting for our core.
  constexpr i64 kYieldFor = 200'000;
  for (const i64 start = now(); !done();) {
    const i64 time = now();
    if (time > deadline) return false;
    if (time - start < kYieldFor) {
      std::this_thread::yield();
    } else {  // Oversleeping then adds a small share to the wait.
      std::this_thread::sleep_for(std::chrono::nanoseconds(least<i64>((time - start) / 16, 1e6)));
    }
  }
  return true;
}

// Release and acquire put each rank's earlier writes before its peers' later reads.
inline void announce(const Meeting& meeting, Signal mine) {
  for (i64 peer = 0; peer < meeting.count; ++peer) {
    if (!meeting.linked(peer)) continue;
    __atomic_store_n(meeting.word(0, peer, meeting.own, mine), mine.bits, __ATOMIC_RELEASE);
  }
}

inline void attend(const Meeting& meeting) {
  const i64 deadline = now() + meeting.patience;
  const Signal mine = meeting.signal(++*meeting.rounds, *meeting.fault.word);
  announce(meeting, mine);
  for (i64 peer = 0; peer < meeting.count; ++peer) {
    if (!meeting.linked(peer)) continue;
    Signal theirs;
    wait_until(deadline, [&] {
      theirs = {__atomic_load_n(meeting.word(0, meeting.own, peer, mine), __ATOMIC_ACQUIRE)};
      return meeting.ends_wait(mine, theirs) || *meeting.aborted;
    });
    meeting.report(meeting.verdict(peer, mine, theirs));
  }
}

}  // namespace heterps::cpu
