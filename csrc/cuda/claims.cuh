// Taking and freeing rows. A whole warp calls these, and shares its atomics on the counts.
#pragma once

#include "../common/store_ops.h"
#include "block.cuh"

namespace heterps {

// Adds `amount` to the count for each chosen lane, and gives each lane the value before its turn.
HPS_FN i64 take_tickets(i64* count, u32 chosen, i64 amount) {
  const i64 first = warp_lane() == 0 ? atomic_add(count, amount * __popc(chosen)) : 0;
  return __shfl_sync(kWholeWarp, first, 0) + amount * __popc(chosen & lanes_below(warp_lane()));
}

HPS_FN void count_rows(const Store& store, bool chosen, i32 table, i64 amount) {
  const u32 peers = __match_any_sync(kWholeWarp, chosen ? table : kPadding);
  if (chosen && !(peers & lanes_below(warp_lane()))) {
    atomic_add(&store.table_counts[table].rows, amount * __popc(peers));
  }
}

// The new row of each lane that wants one, else kMissing.
HPS_FN i32 claim_rows(const Store& store, bool wanted, i64 key, i32 table) {
  const u32 wanting = __ballot_sync(kWholeWarp, wanted);
  if (!wanting) return kMissing;
  const i64 ticket = take_tickets(&store.counts->rows, wanting, 1);
  const i32 row = wanted ? admit_key(store, key, table, ticket) : kMissing;
  count_rows(store, row >= 0, table, 1);
  return row;
}

// Gives each key that lacks a row the one that claim(store, wanted, key, table) returns.
template <class Claim>
HPS_FN void for_missing_keys(const Located& op, Claim claim) {
  const Store store = *op.store;
  // The word may be raised while the kernel runs, and the warp must agree on what it saw.
  if (__any_sync(kWholeWarp, *store.fault.word != 0)) return;
  const i64 count = op.list.size();
  for_items_by_warp(count, [&](i64 i) {
    const bool wanted = i < count && op.wants_row(store, i);
    const i64 key = wanted ? op.list.keys[i] : 0;
    const i32 table = wanted ? op.list.tables[i] : kPadding, row = claim(store, wanted, key, table);
    if (wanted) op.rows[i] = row;
  });
}

// Erases what each lane has found.
HPS_FN void release_rows(const Store& store, Found found, i32 table, bool recorded = true) {
  const bool freed = unlink(store, found, table, recorded);
  const u32 freeing = __ballot_sync(kWholeWarp, freed);
  if (!freeing) return;
  const i64 ticket = take_tickets(&store.counts->rows, freeing, -1);
  if (freed) store.free_rows[ticket - 1] = found.row;
  if (warp_lane() == 0) atomic_add(&store.counts->erased, __popc(freeing));
  count_rows(store, freed, table, -1);
}

}  // namespace heterps
