// Waiting for other processes in shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <thread>

#include "../common/barrier.h"

namespace heterps::cpu {

inline i64 now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

// A futex is 32 bits wide. These are the halves of a word on a little-endian CPU.
inline const u32* low_half(const void* word) { return (const u32*)word; }
inline const u32* high_half(const void* word) { return (const u32*)word + 1; }

inline void wake_all(const u32* futex) { syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX); }

// For a few microseconds at most. A loop of system calls would slow the core's other thread, which
// may be the awaited peer.
inline void pause_while_unchanged(const u32* word, u32 seen) {
  for (int i = 0; i < 64 && __atomic_load_n(word, __ATOMIC_RELAXED) == seen; ++i) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// Returns whether done() came true before the deadline. The peer that makes it true changes
// `futex`, and then wakes it: always, or only if it sees that `asleep` is set.
template <class Done>
bool wait_until(i64 deadline, const u32* futex, u64* asleep, Done done) {
  // Peers that do the same work are usually this close, and waking takes a share of that. After
  // it, a peer may be waiting for our core.
  constexpr i64 kYieldFor = 1'000'000;
  constexpr i64 kLongestSleep = 5'000'000;  // Nothing wakes the futex when the host aborts.
  for (const i64 start = now();;) {
    const u32 seen = __atomic_load_n(futex, __ATOMIC_ACQUIRE);
    if (done()) return true;
    const i64 time = now();
    if (time > deadline) return false;
    if (time - start < kYieldFor) {
      std::this_thread::yield();
      pause_while_unchanged(futex, seen);
      continue;
    }
    const timespec timeout = {0, least(deadline - time, kLongestSleep)};
    if (asleep) __atomic_store_n(asleep, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, futex, FUTEX_WAIT, seen, &timeout);
    if (asleep) __atomic_store_n(asleep, 0, __ATOMIC_RELAXED);
  }
}

// A rank sends no signal to itself, so that word of its row says whether it sleeps.
inline u64* asleep_flag(const Meeting& meeting, i64 peer, Signal mine) {
  return meeting.word(0, peer, peer, mine);
}

// Release and acquire put each rank's earlier writes before its peers' later reads. In the total
// order, either this rank sees that a peer sleeps, or that peer's futex sees the signal.
inline void announce(const Meeting& meeting, Signal mine) {
  for (i64 peer = 0; peer < meeting.count; ++peer) {
    if (!meeting.linked(peer)) continue;
    u64* word = meeting.word(0, peer, meeting.own, mine);
    __atomic_store_n(word, mine.bits, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(asleep_flag(meeting, peer, mine), __ATOMIC_SEQ_CST)) {
      wake_all(high_half(word));
    }
  }
}

inline void attend(const Meeting& meeting) {
  const i64 start = now(), deadline = start + meeting.patience;
  const Signal mine = meeting.signal(++*meeting.rounds, *meeting.fault.word);
  announce(meeting, mine);
  for (i64 peer = 0; peer < meeting.count; ++peer) {
    if (!meeting.linked(peer)) continue;
    Signal theirs;
    const u64* word = meeting.word(0, meeting.own, peer, mine);  // Its high half has the round.
    wait_until(deadline, high_half(word), asleep_flag(meeting, meeting.own, mine), [&] {
      theirs = {__atomic_load_n(word, __ATOMIC_ACQUIRE)};
      const bool has_ended = meeting.ends_wait(mine, theirs) || *meeting.aborted;
      meeting.show_wait(peer, now() - start, has_ended);
      return has_ended;
    });
    meeting.report(meeting.verdict(peer, mine, theirs));
  }
}

}  // namespace heterps::cpu
