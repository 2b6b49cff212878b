// Creating rows, and assigning to them.
#define HPS_LANE_CHUNKS 1  // Rows are started an element at a time, which suits wide subwarps.
#include "../common/policy_ops.h"
#include "../common/tier_ops.h"
#include "claims.cuh"
#include "subwarp.cuh"

using namespace heterps;
using Rule = HPS_RULE;

// Each thread claims one key's row; then the warp's subwarps share out the new rows.
HPS_FN i32 create_rows(const TableGroup& group, bool wanted, i64 key, i32 table) {
  const i32 row = claim_rows(group, wanted, key, table);
  if (!__any_sync(kWholeWarp, row >= 0)) return row;
  for (int lane = warp_lane() / kLanes; lane < 32; lane += 32 / kLanes) {
    const i32 lane_row = __shfl_sync(kWholeWarp, row, lane);
    const i32 lane_table = __shfl_sync(kWholeWarp, table, lane);
    const i64 lane_key = __shfl_sync(kWholeWarp, key, lane);
    if (lane_row < 0) continue;
    create_row<Element, Rule>(group, lane_key, lane_table, lane_row, kDim, subwarp_lane(), kLanes);
  }
  return row;
}

HPS_KERNEL insert(Located op) {
  follow();
  for_missing_keys(op, [](auto&&... key) { return create_rows(key...); });
}

HPS_KERNEL pick_and_insert(Located op, const i32* first_positions, const i32* by_position) {
  follow();
  pick(op, first_positions, by_position);  // Each thread then reads only what it has written.
  for_missing_keys(op, [](auto&&... key) { return create_rows(key...); });
}

// Either kind of claim is a long chain of loads, so each has every other block.
HPS_KERNEL admit(CountOp op) {
  follow();
  const bool admitting = blockIdx.x % 2;
  const TableGroup group = op.beside_update(admitting ? *op.target.group : *op.waiting);
  const i64 count = op.target.list.size(), first = (i64)(blockIdx.x / 2) * kBlock + threadIdx.x;
  for (i64 i = first; i - threadIdx.x < count; i += grid_threads() / 2) {
    const bool wanted = i < count && op.totals[i] && op.admits(group, i) == admitting;
    const i64 key = wanted ? op.target.list.keys[i] : 0;
    const i32 table = wanted ? op.target.list.tables[i] : kPadding;
    op.start_use(group, admitting ? create_rows(group, wanted, key, table)
                                  : claim_rows(group, wanted, key, table), i);
  }
}

HPS_KERNEL init_rows(InitRowsOp op) {
  const TableGroup group = *op.target.group;
  for_items_by_subwarp(op.size(), [&](i64 j) {
    const i64 i = op.item(j);
    create_row<Element, Rule>(group, op.target.list.keys[i], op.target.list.tables[i],
                              op.target.rows[i], kDim, subwarp_lane(), kLanes);
  });
}

HPS_KERNEL assign(AssignOp op) {
  const TableGroup group = *op.target.group;
  if (*group.fault.word) return;
  for_items_by_subwarp(op.target.list.size(), [&](i64 i) {
    const i32 row = op.target.rows[i], table = op.target.list.tables[i], source = op.sources[i];
    if (row < 0) return;
    if (!group.tiers) {
      Vector values;
      Share<Stored> stored;
      values.load(op.values + (i64)source * kDim, (u64)op.values % 16 == 0);
      for_elements([&](int e, int) { stored[e] = Element::nearest(values[e]); });
      stored.store(cells<Stored>(group, kVector, row, kDim));
    }
    note_assignment<Rule>(group, table, row, kDim, subwarp_lane(), kLanes);
  });
}
