// Taking and freeing rows, and prefetching the slots that doing so will probe.
#pragma once

#include <utility>

#include "../common/index_ops.h"
#include "parallel.h"

namespace heterps::cpu {

template <bool once = false>
void prefetch_slot(const TableGroup& group, const KeyList& list, i64 i) {
  const Slot* home = group.slots + home_slot(group.slot_count, list.keys[i], list.tables[i]);
  prefetch<once>(home);
  prefetch<once>(home + 2);  // Most probes end within three slots, which may lie in two lines.
}

HPS_FN void erase_found(const TableGroup& group, Found found, i32 table, bool recorded = true) {
  const Unlinked unlinked = unlink(group, found, table, recorded);
  if (!unlinked.freed_row) return;
  group.free_rows[atomic_add(&group.counts->rows, -1) - 1] = found.row;
  if (unlinked.left_erased_slot) atomic_add(&group.counts->erased, 1);
  atomic_add(&group.table_counts[table].rows, -1);
}

// Gives a row to each key for which wants(i) is true, and calls made(i, row).
template <class Wants, class Made>
void claim_rows(const Context& context, const TableGroup& group, const KeyList& list, Wants wants,
                Made made) {
  if (*group.fault.word) return;
  for_ranges(context, list.size(), list.size(), [&](i64 begin, i64 end) {
    // A table's keys come in runs, so its count is raised once a run.
    i32 run_table = 0;
    i64 run = 0;
    while (begin < end) {
      // A list of the keys tells whose slots to prefetch. This many fit in the first cache.
      constexpr i64 kListed = 1024;
      i64 listed[kListed], count = 0;
      while (begin < end && !wants(begin)) ++begin;  // Often none is wanted, and this is faster.
      for (; begin < end && count < kListed; count += wants(begin++)) listed[count] = begin;
      if (!count) break;
      const i64 ticket = atomic_add(&group.counts->rows, count);
      i32 rows[kListed];
      for (i64 j = -kAhead; j < count; ++j) {
        if (j + kAhead < count) prefetch_slot(group, list, listed[j + kAhead]);
        if (j < 0) continue;
        rows[j] = admit_key(group, list.keys[listed[j]], list.tables[listed[j]], ticket + j);
      }
      // Apart, since taking a slot is atomic, and would wait for the last row's stores.
      for (i64 j = 0; j < count; ++j) {
        if (rows[j] == kMissing) continue;
        made(listed[j], rows[j]);
        if (const i32 table = list.tables[listed[j]]; table != run_table) {
          atomic_add(&group.table_counts[run_table].rows, std::exchange(run, 0));
          run_table = table;
        }
        ++run;
      }
    }
    if (run) atomic_add(&group.table_counts[run_table].rows, run);
  });
}

}  // namespace heterps::cpu
