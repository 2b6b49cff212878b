// The index from (table, key) to a row number: open addressing with linear probing.
// Inserting never overlaps with erasing, nor with finding the same key, so nothing waits. A GPU may
// find other keys meanwhile, since it loads and stores a slot in one access.
#pragma once

#include "hash.h"
#include "tiers.h"

namespace heterps {

HPS_FN i64 home_slot(i64 slot_count, i64 key, i32 table) {
  return (i64)high_product(key_hash(key, table), (u64)slot_count);
}

// Walks on from a slot, and returns the first at which `stop` is true.
template <class Stop>
HPS_FN Slot* probe(Slot* slots, i64 slot_count, i64 at, Stop stop) {
  while (!stop(slots[at])) at = at + 1 == slot_count ? 0 : at + 1;
  return slots + at;
}

struct Found {
  Slot* slot = nullptr;
  i32 row = kMissing;
};

HPS_FN Found find_key(const TableGroup& group, i64 key, i32 table) {
  i32 row = kMissing;
  const i64 home = home_slot(group.slot_count, key, table);
  Slot* slot = probe(group.slots, group.slot_count, home, [&](const Slot& at) {
#ifdef __CUDACC__
    const Slot seen = at;
#else
    const Slot seen = {at.key, at.row, atomic_peek(&at.tag)};  // Another key may be being erased.
#endif
    if (seen.tag == table + 1 && seen.key == key) row = seen.row;
    return row != kMissing || seen.tag == kEmpty;
  });
  return {slot, row};
}

// The key must be absent, and no other thread may be placing it. An erased slot that it takes
// still counts as erased, which only brings the next rebuild forward. `taken` slots from its home
// on are known to be in use.
HPS_FN void place_key(Slot* slots, i64 slot_count, i64 key, i32 table, i32 row, i64 taken = 0) {
  const i64 start = home_slot(slot_count, key, table) + taken;
#ifdef __CUDACC__
  const i32 tag = kFilling;  // A probe for the key that the slot last held must not match it.
#else
  const i32 tag = table + 1;
#endif
  Slot* slot = probe(slots, slot_count, start < slot_count ? start : 0, [&](Slot& at) {
    // A plain load passes over a line's slots at once. If it is stale, the swap fails.
    const i32 seen = atomic_peek(&at.tag);
    return (seen == kEmpty || seen == kErased) && atomic_cas(&at.tag, seen, tag) == seen;
  });
#ifdef __CUDACC__
  __stcg((uint4*)slot, uint4{(u32)key, (u32)((u64)key >> 32), (u32)row, (u32)table + 1});
#else
  slot->key = key;
  slot->row = row;
#endif
}

// What taking a key out of the index has done.
struct Unlinked {
  bool freed_row, left_erased_slot;
};

// Takes a key out of the index, but leaves the counts and the free rows to the caller. Of several
// threads that do so for one key, one frees the row. No probe passes a slot whose next is empty, so
// such a slot becomes empty too, and does not bring a rebuild nearer.
HPS_FN Unlinked unlink(const TableGroup& group, Found found, i32 table, bool recorded) {
  if (found.row < 0) return {};
  const Slot* next = found.slot + 1 < group.slots + group.slot_count ? found.slot + 1 : group.slots;
  const i32 unrecorded = atomic_peek(&next->tag) == kEmpty ? kEmpty : kErased;
  const bool saved = cell<Marks>(group, kMarks, found.row)->saved;
  const i32 tag = recorded && saved ? removed_tag(table) : unrecorded;
  if (atomic_cas(&found.slot->tag, table + 1, tag) != table + 1) return {};
  if (group.columns[kOwners]) *cell<Owner>(group, kOwners, found.row) = 0;
  if (group.tiers) give_up_place(group, found.row);
  return {true, tag != kEmpty};
}

HPS_FN i64 row_limit(const TableGroup& group) {
  return least(group.capacity, group.usable_slots - group.counts->erased);
}

// Gives a new key a row. `ticket` is the old value of counts->rows, which the caller has raised.
HPS_FN i32 admit_key(const TableGroup& group, i64 key, i32 table, i64 ticket, i64 taken = 0) {
  if (ticket >= row_limit(group)) {
    atomic_add(&group.counts->rows, -1);
    raise_fault(group.fault, kNoRoom);
    return kMissing;
  }
  const i32 row = group.free_rows[ticket];
  place_key(group.slots, group.slot_count, key, table, row, taken);
  *cell<Marks>(group, kMarks, row) = {true, false};
  if (group.columns[kUsage]) {
    clear_usage(group, table, row);
    *cell<i64>(group, kKeys, row) = key;
    set_owner(group, row, table);
  }
  return row;
}

}  // namespace heterps
