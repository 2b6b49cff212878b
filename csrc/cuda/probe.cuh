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

struct Search {
  i32 row;
  i64 taken;  // If the row is kMissing, as taken_slots.
};

// find_row and taken_slots in one probe, for a key that is likely to be new.
HPS_FN Search search(const TableGroup& group, i64 key, i32 table) {
  constexpr int kSlots = kSlotsPerFetch;
  const i64 count = group.slot_count, home = home_slot(count, key, table);
  i32 row = kMissing;
  i64 free = -1;
  for (i64 at = home;;) {
    const i64 first = at & -kSlots;
    auto is_ahead = [&](int k) { return first + k >= at && first + k < count; };
    uint4 loaded[kSlots];
    for_each<kSlots>([&](int k) {
      if (is_ahead(k)) loaded[k] = __ldca((const uint4*)(group.slots + first + k));
    });
    bool ended = false;
    for_each<kSlots>([&](int k) {
      if (ended || !is_ahead(k)) return;
      const Slot slot = recast<Slot>(loaded[k]);
      if (slot.tag == table + 1 && slot.key == key) row = slot.row;
      if (free < 0 && (slot.tag == kEmpty || slot.tag == kErased)) free = first + k;
      ended = row != kMissing || slot.tag == kEmpty;
    });
    if (ended) return {row, (free < home ? count : free) - home};
    at = first + kSlots < count ? first + kSlots : 0;
  }
}

HPS_FN i32 find_row(const TableGroup& group, i64 key, i32 table) {
  return table < 0 ? table : find_row(group.slots, group.slot_count, key, table);
}

}  // namespace heterps
