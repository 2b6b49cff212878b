// The index from (table, key) to a row number: open addressing with linear probing.
// Finding, inserting and erasing are separate operations that never overlap, so nothing waits.
#pragma once

#include "hash.h"
#include "store.h"

namespace heterps {

HPS_FN i64 home_slot(i64 slot_count, i64 key, i32 table) {
  return (i64)high_product(key_hash(key, table), (u64)slot_count);
}

// Walks from the key's home slot, and returns the first slot at which `stop` is true.
template <class Stop>
HPS_FN Slot* probe(Slot* slots, i64 slot_count, i64 key, i32 table, Stop stop) {
  i64 at = home_slot(slot_count, key, table);
  while (!stop(slots[at])) at = at + 1 == slot_count ? 0 : at + 1;
  return slots + at;
}

struct Found {
  Slot* slot;
  i32 row;  // Or kMissing.
};

HPS_FN Found find_key(const Store& store, i64 key, i32 table) {
  i32 row = kMissing;
  Slot* slot = probe(store.slots, store.slot_count, key, table, [&](const Slot& at) {
    const Slot seen = at;
    if (seen.tag == table + 1 && seen.key == key) row = seen.row;
    return row != kMissing || seen.tag == kEmpty;
  });
  return {slot, row};
}

// The key must be absent, and no other thread may be placing it.
HPS_FN void place_key(Slot* slots, i64 slot_count, i64 key, i32 table, i32 row) {
  Slot* slot = probe(slots, slot_count, key, table, [&](Slot& at) {
    return atomic_cas(&at.tag, kEmpty, table + 1) == kEmpty;
  });
  slot->key = key;
  slot->row = row;
}

// Of several threads that erase one key, one frees its row.
HPS_FN void erase_key(const Store& store, i64 key, i32 table) {
  const Found found = find_key(store, key, table);
  if (found.row == kMissing || atomic_cas(&found.slot->tag, table + 1, kErased) == kErased) return;
  store.free_rows[atomic_add(&store.counts->rows, -1) - 1] = found.row;
  atomic_add(&store.counts->erased, 1);
  atomic_add(&store.table_counts[table].rows, -1);
}

HPS_FN i64 row_limit(const Store& store) {
  return least(store.capacity, store.usable_slots - store.counts->erased);
}

// Gives a new key a row. `ticket` is the old value of counts->rows, which the caller has raised.
HPS_FN i32 admit_key(const Store& store, i64 key, i32 table, i64 ticket) {
  if (ticket >= row_limit(store)) {
    atomic_add(&store.counts->rows, -1);
    raise_fault(store.fault, kNoRoom);
    return kMissing;
  }
  const i32 row = store.free_rows[ticket];
  place_key(store.slots, store.slot_count, key, table, row);
  return row;
}

}  // namespace heterps
