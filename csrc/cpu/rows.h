// Creating rows, and assigning to them.
#pragma once

#include "../common/row.h"
#include "index.h"

namespace heterps::cpu {

template <class Element, class Rule>
void insert(const Context& context, const Located& op) {
  const Store store = *op.store;
  if (*store.fault.word) return;
  for_ranges(context, op.list.size(), op.list.size(), [&](i64 begin, i64 end) {
    i64 wanted = 0;
    for (i64 i = begin; i < end; ++i) wanted += op.wants_row(store, i);
    if (!wanted) return;
    i64 ticket = atomic_add(&store.counts->rows, wanted);
    // A table's keys come in runs, so its count is raised once a run.
    i32 run_table = 0;
    i64 run = 0;
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch_slot(store, op.list, i + kAhead);
      if (!op.wants_row(store, i)) continue;
      const i32 table = op.list.tables[i];
      const i32 row = op.rows[i] = admit_key(store, op.list.keys[i], table, ticket++);
      if (row == kMissing) continue;
      create_row<Element, Rule>(store, op.list.keys[i], table, row, context.dim, 0, 1);
      if (table != run_table) {
        atomic_add(&store.table_counts[run_table].rows, run);
        run_table = table;
        run = 0;
      }
      ++run;
    }
    atomic_add(&store.table_counts[run_table].rows, run);
  });
}

template <class Element, class Rule>
void assign(const Context& context, const AssignOp& op) {
  const Store store = *op.target.store;
  if (*store.fault.word) return;
  for_items(context, op.target.list.size(), [&](i64 i) {
    if (op.target.rows[i] < 0) return;
    const float* values = op.values + (i64)op.sources[i] * context.dim;
    reset_row<Element, Rule>(store, op.target.list.tables[i], op.target.rows[i], context.dim, 0, 1,
                             [&](int column) { return values[column]; });
  });
}

}  // namespace heterps::cpu
