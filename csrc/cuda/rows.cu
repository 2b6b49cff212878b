// Creating rows, and assigning to them.
#include "team.cuh"

using namespace heterps;
using Rule = HPS_RULE;

// Each lane admits one key; then the warp's teams share out the new rows.
HPS_KERNEL insert(Located op) {
  const Store store = *op.store;
  // The word may be raised while this kernel runs, and the warp must agree on what it saw.
  if (__any_sync(kWholeWarp, *store.fault.word != 0)) return;
  const i64 count = op.list.size();
  for_items_by_warp(count, [&](i64 i) {
    const bool wanted = i < count && op.wants_row(store, i);
    const u32 wanting = __ballot_sync(kWholeWarp, wanted);
    if (!wanting) return;
    const i64 key = wanted ? op.list.keys[i] : 0;
    const i32 table = wanted ? op.list.tables[i] : kPadding;
    i64 ticket = warp_lane() == 0 ? atomic_add(&store.counts->rows, __popc(wanting)) : 0;
    ticket = __shfl_sync(kWholeWarp, ticket, 0) + __popc(wanting & lanes_below(warp_lane()));
    i32 row = kMissing;
    if (wanted) row = op.rows[i] = admit_key(store, key, table, ticket);

    const u32 peers = __match_any_sync(kWholeWarp, row < 0 ? kPadding : table);
    if (row >= 0 && !(peers & lanes_below(warp_lane()))) {
      atomic_add(&store.table_counts[table].rows, __popc(peers));
    }
    for (int lane = warp_lane() / kLanes; lane < 32; lane += 32 / kLanes) {
      const i32 its_row = __shfl_sync(kWholeWarp, row, lane);
      const i32 its_table = __shfl_sync(kWholeWarp, table, lane);
      const i64 its_key = __shfl_sync(kWholeWarp, key, lane);
      if (its_row < 0) continue;
      create_row<Element, Rule>(store, its_key, its_table, its_row, kDim, team_lane(), kLanes);
    }
  });
}

HPS_KERNEL assign(AssignOp op) {
  const Store store = *op.target.store;
  if (*store.fault.word) return;
  for_items_by_team(op.target.list.size(), [&](i64 i) {
    if (op.target.rows[i] < 0) return;
    const float* values = op.values + (i64)op.sources[i] * kDim;
    reset_row<Element, Rule>(store, op.target.list.tables[i], op.target.rows[i], kDim, team_lane(),
                             kLanes, [&](int column) { return values[column]; });
  });
}
