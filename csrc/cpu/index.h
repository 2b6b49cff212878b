// Operations on a store's index.
#pragma once

#include "../common/store_ops.h"
#include "parallel.h"

namespace heterps::cpu {

template <bool once = false>
void prefetch_slot(const Store& store, const KeyList& list, i64 i) {
  const Slot* home = store.slots + home_slot(store.slot_count, list.keys[i], list.tables[i]);
  prefetch<once>(home, 1);
  prefetch<once>(home + 2, 1);  // Most probes end within three slots, which may lie in two lines.
}

inline void find(const Context& context, const Located& op) {
  const Store store = *op.store;
  for_ranges(context, op.list.size(), op.list.size(), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch_slot(store, op.list, i + kAhead);
      op.find(store, i);
    }
  });
}

HPS_FN void erase_found(const Store& store, Found found, i32 table, bool recorded = true) {
  if (!unlink(store, found, table, recorded)) return;
  store.free_rows[atomic_add(&store.counts->rows, -1) - 1] = found.row;
  atomic_add(&store.counts->erased, 1);
  atomic_add(&store.table_counts[table].rows, -1);
}

// These two run on one thread: they write shared words for each item.
inline void erase(const Context&, const EraseOp& op) {
  for (i64 i = 0, end = op.list.size(); i < end; ++i) {
    if (i + kAhead < end) prefetch_slot(*op.store, op.list, i + kAhead);
    erase_found(*op.store, op.find(i), op.list.tables[i], op.recorded);
  }
}

inline void list(const Context&, const ListOp& given) {
  const ListOp op = given;
  Slot* slots = op.store->slots;
  i64 count = 0;
  for (i64 i = op.begin; i < op.end; ++i) {
    if (op.wants(slots[i])) op.take(slots[i], count++);
  }
  *op.cursor = count;
}

inline void rehash(const Context& context, const RehashOp& op) {
  for_items(context, op.from_count, op);
}

inline void probes(const Context& context, const ProbesOp& op) { for_items(context, op.runs, op); }

inline void settle(const Context&, const SettleOp& op) {
  for (i64 i = 0; i < std::max<i64>(op.tables, 1); ++i) op(i);
}

}  // namespace heterps::cpu
