// The counts that travel with the keys in an all-to-all call of fixed capacity.
//
// Each peer's share has room for `capacity` keys of a table group, and a ShareCounts in its header.
// A rank with more than that for some peer sends none of the group's keys, and all peers see why.
#pragma once

#include "table_group.h"

namespace heterps {

struct ShareCounts {
  i32 keys;     // In this share.
  i32 largest;  // The most that the sender has for any peer, whether or not they fit.
};

struct Shares {
  char* first;  // The group's counts in the first share.
  i64 stride;
  i64 peers;
  i64 capacity;

  HPS_FN ShareCounts& at(i64 peer) const { return *(ShareCounts*)(first + peer * stride); }
};

struct WriteCountsOp {
  Shares to;
  const i32* starts;  // [peers + 1], of the keys that this rank has.
  i32* sent_starts;   // The same, of those that it sends.
  Fault fault;        // Given in a graph, where no host can send the keys again.

  HPS_FN void operator()() const {
    i32 largest = 0;
    for (i64 peer = 0; peer < to.peers; ++peer) {
      const i32 keys = starts[peer + 1] - starts[peer];
      largest = keys > largest ? keys : largest;
    }
    const bool fits = largest <= to.capacity;
    sent_starts[0] = 0;
    for (i64 peer = 0; peer < to.peers; ++peer) {
      sent_starts[peer + 1] = fits ? starts[peer + 1] : 0;
      to.at(peer) = {fits ? starts[peer + 1] - starts[peer] : 0, largest};
    }
    if (!fits && fault.word) raise_fault(fault, kOverflow);
  }
};

// An aborted call leaves rubbish, so a count is believed only as far as the share has room.
struct ReadCountsOp {
  Shares from;
  i32* starts;

  HPS_FN void operator()() const {
    i32 total = starts[0] = 0;
    for (i64 peer = 0; peer < from.peers; ++peer) {
      const i32 keys = from.at(peer).keys;
      starts[peer + 1] = total += keys >= 0 && keys <= from.capacity ? keys : 0;
    }
  }
};

}  // namespace heterps
