// Taking and freeing rows. A warp or a block calls these, and shares its atomics on the counts.
#pragma once

#include "../common/index_ops.h"
#include "probe.cuh"

namespace heterps {

// Adds `amount` to the count for each chosen lane, and gives each lane the value before its turn.
HPS_FN i64 take_tickets(i64* count, u32 chosen, i64 amount) {
  const i64 first = warp_lane() == 0 ? atomic_add(count, amount * __popc(chosen)) : 0;
  return __shfl_sync(kWholeWarp, first, 0) + amount * __popc(chosen & lanes_below(warp_lane()));
}

HPS_FN void count_rows(const TableGroup& group, bool chosen, i32 table, i64 amount) {
  const u32 peers = __match_any_sync(kWholeWarp, chosen ? table : kPadding);
  if (chosen && !(peers & lanes_below(warp_lane()))) {
    atomic_add(&group.table_counts[table].rows, amount * __popc(peers));
  }
}

// The new row of each thread that wants one, else kMissing. The whole block calls it.
// `taken` is what taken_slots gives, if the caller knows it. Atomics on one count take turns, so
// a block whose threads all name the same table makes only one.
template <bool kSameTable = false>
HPS_FN i32 claim_rows(const TableGroup& group, bool wanted, i64 key, i32 table, i64 taken = -1) {
  __shared__ i64 first_ticket;
  if (!__syncthreads_or(wanted)) return kMissing;
  const Scan<i32> scan = block_scan<i32>(wanted);
  const i64 first = threadIdx.x == 0 ? atomic_add(&group.counts->rows, scan.total) : 0;
  if (wanted && taken < 0) taken = taken_slots(group, key, table);
  if (threadIdx.x == 0) first_ticket = first;
  __syncthreads();
  const i32 row =
      wanted ? admit_key(group, key, table, first_ticket + scan.before, taken) : kMissing;
  if (!kSameTable) return count_rows(group, row >= 0, table, 1), row;
  if (threadIdx.x == 0) atomic_add(&group.table_counts[table].rows, scan.total);
  if (wanted && row < 0) atomic_add(&group.table_counts[table].rows, -1);
  return row;
}

// Gives each key that lacks a row the one that claim(group, wanted, key, table) returns.
template <class Claim>
HPS_FN void for_missing_keys(const Located& op, Claim claim) {
  const TableGroup group = *op.group;
  const i64 count = op.list.size();
  if (grid_thread() - threadIdx.x >= count) return;
  const bool faulty = *group.fault.word;
  for (i64 i = grid_thread(); i - threadIdx.x < count; i += grid_threads()) {
    const i64 key = i < count ? op.list.keys[i] : 0;
    const i32 table = i < count ? op.list.tables[i] : kPadding;
    const bool wanted = i < count && op.wants_row(group, i) && !faulty;
    const i32 row = claim(group, wanted, key, table);
    if (wanted) op.rows[i] = row;
  }
}

// As `find`, from the rows that a pool has found for all positions. With none, all are missing.
HPS_FN void pick(const Located& op, const i32* first_positions, const i32* by_position) {
  for_items(op.list.size(), [&](i64 i) {
    op.rows[i] = by_position ? by_position[first_positions[i]] : kMissing;
  });
}

// Erases what each thread has found. The whole block calls it.
HPS_FN void release_rows(const TableGroup& group, Found found, i32 table, bool recorded = true) {
  __shared__ i64 last_ticket;
  const Unlinked own = unlink(group, found, table, recorded);
  const Scan<u32> scan = block_scan<u32>(own.freed_row | own.left_erased_slot << 16);
  if (!scan.total) return;
  if (threadIdx.x == 0) {
    if (scan.total >> 16) atomic_add(&group.counts->erased, scan.total >> 16);
    last_ticket = atomic_add(&group.counts->rows, -(i64)(u16)scan.total) - 1;
  }
  count_rows(group, own.freed_row, table, -1);
  __syncthreads();
  if (own.freed_row) group.free_rows[last_ticket - (u16)scan.before] = found.row;
}

}  // namespace heterps
