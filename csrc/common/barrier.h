// A barrier among the ranks that share memory, and the clock that times an exchange's phases.
#pragma once

#include "table_group.h"

namespace heterps {

HPS_FN i64 blamed(i64 code, i64 rank) { return code | (rank + 1) << kFaultRankShift; }

// A rank's error word as its peers hear of it. One that blames no rank is that rank's own.
HPS_FN i64 told_by(i64 rank, i64 word) {
  return word && !fault_rank(word) ? blamed(word, rank) : word;
}

enum Phase : i64 { kIdle, kInnerExchange, kInnerBarrier, kAllToAll, kNodeBarrier };

struct Clock {
  i64* words;  // When the last phase ended, then the nanoseconds spent in each phase but kIdle.

  HPS_FN void end(Phase phase, i64 now) const {
    if (phase != kIdle) words[phase] += now - words[0];
    words[0] = now;
  }
};

// Ends a phase. A collective that the host has aborted leaves rubbish, so this also stops the
// operations that would use it.
struct TickOp {
  Clock clock;
  Phase phase;
  const volatile i64* aborted;
  Fault fault;

  HPS_FN void operator()(i64 now) const {
    clock.end(phase, now);
    if (*aborted) raise_fault(fault, kAborted);
  }
};

// Carries the error word along with a collective's data, as a barrier does with its signal.
struct SealOp {
  const i64* seals;  // The address of a 32-bit word in each peer's share.
  i64 count;
  i64 opening;  // Whether the shares have arrived, or are about to leave.
  i64 own_rank;
  Fault fault;

  HPS_FN void operator()() const {
    for (i64 peer = 0; peer < count; ++peer) {
      i32* seal = (i32*)seals[peer];
      if (!opening) *seal = told_by(own_rank, *fault.word);
      if (opening && *seal) raise_fault(fault, *seal);
    }
  }
};

// What a rank tells a peer on arrival, in one word so that one store sends it.
struct Signal {
  u64 bits;

  static HPS_FN Signal of(i64 round, i64 call, i64 fault) {
    return {(u64)round << 56 | (u64)(u32)call << 24 | ((u64)fault & 0xFFFFFF)};
  }
  HPS_FN u64 round() const { return bits >> 56; }
  HPS_FN u32 call() const { return bits >> 24; }
  HPS_FN i64 fault() const { return bits & 0xFFFFFF; }
};

// Ranks meet on channels, which are independent of one another. For each channel, a rank has two
// rows of signals, with a word for each peer. A peer can be one round ahead, and then writes the
// other row. So no signal is more than two rounds old, and rounds may wrap.
//
// A fault travels with the signal, so that all ranks stop writing before the same update.
struct Meeting {
  const i64* signals;  // Each peer's address, or 0 if it is not linked to this rank.
  const i64* ranks;    // Each peer's rank in the job.
  i64 count;
  i64 own;
  i64* rounds;  // Each channel's latest. They are on the device, so a graph can advance them.
  volatile i64* aborted;  // In host memory. The word after it is for `show_wait`.
  Fault fault;
  i64 patience;  // In nanoseconds.
  i64 operation;
  i64 call;

  HPS_FN bool linked(i64 peer) const { return peer < count && peer != own && signals[peer]; }
  HPS_FN u64* word(i64 channel, i64 holder, i64 writer, Signal mine) const {
    return (u64*)signals[holder] + (2 * channel + mine.round() % 2) * count + writer;
  }
  HPS_FN Signal signal(i64 round, i64 word) const {
    return Signal::of(round, call, word ? told_by(ranks[own], word) : 0);
  }
  HPS_FN i64 blame(i64 code, i64 peer) const { return blamed(code, ranks[peer]); }

  // Tells the host whom a long wait is for, so that it can log that.
  HPS_FN void show_wait(i64 peer, i64 waited, bool has_ended) const {
    constexpr i64 kLongWait = 1'000'000'000;
    if (waited > kLongWait) aborted[1] = has_ended ? 0 : ranks[peer] + 1;
  }

  // A rank with a fatal fault no longer waits, so its rounds run ahead.
  static HPS_FN bool ends_wait(Signal mine, Signal theirs) {
    return theirs.round() == mine.round() || is_fatal(theirs.fault()) || is_fatal(mine.fault());
  }
  // The fault that follows from the last signal seen, or 0.
  HPS_FN i64 verdict(i64 peer, Signal mine, Signal theirs) const {
    if (is_fatal(mine.fault())) return 0;
    if (is_fatal(theirs.fault())) return theirs.fault();
    if (theirs.round() != mine.round()) return *aborted ? kAborted : blame(kLate, peer);
    return theirs.call() == mine.call() ? theirs.fault() : blame(kOutOfStep, peer);
  }
  HPS_FN void report(i64 found) const {
    if (found) raise_fault(fault, found | operation << kFaultOperationShift);
  }
};

// A meeting by itself, on channel 0.
struct BarrierOp : Meeting {
  Clock clock;
};

}  // namespace heterps
