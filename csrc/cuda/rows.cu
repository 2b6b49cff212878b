// Creating rows, and assigning to them.
#include "../common/lifecycle_ops.h"
#include "claims.cuh"
#include "team.cuh"

using namespace heterps;
using Rule = HPS_RULE;

// Each lane claims one key's row; then the warp's teams share out the new rows.
HPS_FN i32 create_rows(const Store& store, bool wanted, i64 key, i32 table) {
  const i32 row = claim_rows(store, wanted, key, table);
  if (!__any_sync(kWholeWarp, row >= 0)) return row;
  for (int lane = warp_lane() / kLanes; lane < 32; lane += 32 / kLanes) {
    const i32 its_row = __shfl_sync(kWholeWarp, row, lane);
    const i32 its_table = __shfl_sync(kWholeWarp, table, lane);
    const i64 its_key = __shfl_sync(kWholeWarp, key, lane);
    if (its_row < 0) continue;
    create_row<Element, Rule>(store, its_key, its_table, its_row, kDim, team_lane(), kLanes);
  }
  return row;
}

HPS_KERNEL insert(Located op) {
  for_missing_keys(op, [](auto&&... key) { return create_rows(key...); });
}

HPS_KERNEL admit(CountOp op) {
  const Store& store = *op.target.store;
  const i64 count = op.target.list.size();
  for_items_by_warp(count, [&](i64 i) {
    const bool placed = i < count && op.totals[i];
    if (!__any_sync(kWholeWarp, placed)) return;
    const bool admitted = placed && op.admits(store, i);
    const i64 key = placed ? op.target.list.keys[i] : 0;
    const i32 table = placed ? op.target.list.tables[i] : kPadding;
    op.start_use(*op.waiting, claim_rows(*op.waiting, placed && !admitted, key, table), i);
    op.start_use(store, create_rows(store, admitted, key, table), i);
  });
}

HPS_KERNEL assign(AssignOp op) {
  const Store store = *op.target.store;
  if (*store.fault.word) return;
  for_items_by_team(op.target.list.size(), [&](i64 i) {
    if (op.target.rows[i] < 0) return;
    const float* values = op.values + (i64)op.sources[i] * kDim;
    assign_row<Element, Rule>(store, op.target.list.tables[i], op.target.rows[i], values, kDim,
                              team_lane(), kLanes);
  });
}
