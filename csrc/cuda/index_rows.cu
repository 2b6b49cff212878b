// Creating rows.
#define HPS_LANE_CHUNKS 1  // Rows are started an element at a time, which suits wide subwarps.
#include "../common/policy_ops.h"
#include "../common/tier_ops.h"
#include "bit_list.cuh"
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

// Either kind of claim is a long chain of loads, so each has every other block. Few keys need one,
// so a block packs those of several turns.
HPS_KERNEL admit(CountOp op) {
  follow();
  __shared__ BitList claims;
  constexpr int kTurns = 8;
  const bool admitting = blockIdx.x % 2;
  const TableGroup group = op.beside_update(admitting ? *op.target.group : *op.waiting);
  const u32 count = (u32)op.target.list.size(), step = (u32)grid_threads() / 2;
  for (u32 start = blockIdx.x / 2 * kBlock; start < count; start += kTurns * step) {
    u32 turns = 0;
    for_each<kTurns>([&](int k) {
      const u32 i = start + threadIdx.x + k * step;
      turns |= (u32)(i < count && op.totals[i]) << k;
    });
    for (u32 rest = turns; rest; rest &= rest - 1) {
      const int k = __ffs(rest) - 1;
      turns ^= (u32)(op.admits(group, start + threadIdx.x + k * step) != admitting) << k;
    }
    const i32 total = claims.fill(turns, start + threadIdx.x);
    for (i32 at = threadIdx.x; at - (i32)threadIdx.x < total; at += kBlock) {
      const bool wanted = at < total;
      const u32 i = wanted ? claims.item(at, step) : 0;
      const i64 key = wanted ? op.target.list.keys[i] : 0;
      const i32 table = wanted ? op.target.list.tables[i] : kPadding;
      op.start_use(group, admitting ? create_rows(group, wanted, key, table)
                                    : claim_rows(group, wanted, key, table), i);
    }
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
