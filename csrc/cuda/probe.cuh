// Probing the index several slots at a time, since a warp waits for its longest probe.
#pragma once

#include "../common/index.h"
#include "block.cuh"

namespace heterps {

// The slots that memory delivers together.
constexpr int kSlotsPerFetch = 4;

// How many slots from the key's home on are in use, up to the end of the index.
HPS_FN i64 taken_slots(const TableGroup& group, i64 key, i32 table) {
  const i64 home = home_slot(group.slot_count, key, table);
  for (i64 first = home & -kSlotsPerFetch;; first += kSlotsPerFetch) {
    u32 free = 0;
    for_each<kSlotsPerFetch>([&](int k) {
      if (first + k < home) return;
      const i32 tag = first + k < group.slot_count ? __ldca(&group.slots[first + k].tag) : kEmpty;
      free |= (u32)(tag == kEmpty || tag == kErased) << k;
    });
    if (free) return first + __ffs(free) - 1 - home;
  }
}

// As find_key. Most probes end at their first slot.
HPS_FN i32 find_row(const Slot* slots, i64 slot_count, i64 key, i32 table) {
  auto load = [&](i64 at) { return __ldca((const uint4*)(slots + least(at, slot_count - 1))); };
  i32 row = kMissing;
  bool ended = false;
  auto visit = [&](uint4 loaded) {
    const Slot slot = recast<Slot>(loaded);
    if (!ended && slot.tag == table + 1 && slot.key == key) row = slot.row;
    ended |= row != kMissing || slot.tag == kEmpty;
  };
  i64 at = home_slot(slot_count, key, table);
  visit(load(at++));
  while (!ended) {
    if (at >= slot_count) at = 0;
    const i64 first = at & -kSlotsPerFetch;
    uint4 loaded[kSlotsPerFetch];
    for_each<kSlotsPerFetch>([&](int k) {
      if (first + k >= at) loaded[k] = load(first + k);
    });
    for_each<kSlotsPerFetch>([&](int k) {
      if (first + k >= at) visit(loaded[k]);
    });
    at = first + kSlotsPerFetch;
  }
  return row;
}

HPS_FN i32 find_row(const TableGroup& group, i64 key, i32 table) {
  return table < 0 ? table : find_row(group.slots, group.slot_count, key, table);
}

}  // namespace heterps
