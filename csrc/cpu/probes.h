// Linear probing for many keys at once.
#pragma once

#include <utility>

#include "parallel.h"

namespace heterps::cpu {

// Probes `slots` for each item of [begin, end). home(i) is its first slot, or negative to leave it
// out. goes_on(i, slot) looks at one slot, and says whether the item must look at the next.
//
// A probe's length cannot be predicted, and its next slot may miss the caches. So a block of items
// takes one step each, with no branch, and those that go on join the next block. Items with one
// home reach each slot in their own order.
template <class Slot, class Home, class GoesOn>
HPS_FN void probe_in_blocks(Slot* slots, i64 slot_count, i64 begin, i64 end, Home home,
                            GoesOn goes_on) {
  constexpr i64 kBlock = 256;  // Their lines fit in the first cache.
  i64 items[kBlock], places[kBlock];
  for (i64 open = 0; begin < end || open;) {
    for (const i64 stop = least(begin + kBlock - open, end); begin < stop; ++begin) {
      if ((places[open] = home(begin)) < 0) continue;
      __builtin_prefetch(slots + places[open]);
      items[open++] = begin;
    }
    for (i64 j = 0, count = std::exchange(open, 0); j < count; ++j) {
      const i64 item = items[j], place = places[j];
      const bool again = goes_on(item, slots[place]);
      items[open] = item;
      places[open] = place + again == slot_count ? 0 : place + again;
      __builtin_prefetch(slots + places[open]);
      open += again;
    }
  }
}

}  // namespace heterps::cpu
