// Assigning values to rows.
#define HPS_LANE_CHUNKS 1  // State is started an element at a time, which suits wide subwarps.
#include "claims.cuh"
#include "subwarp.cuh"

using namespace heterps;
using Rule = HPS_RULE;

// A subwarp starts a row afresh from one row of `values`.
HPS_FN void assign_values(const TableGroup& group, i32 table, i32 row, const float* values,
                          i64 source) {
  if (!group.tiers) {
    Vector given;
    Share<Stored> stored;
    given.load(values + source * kDim, (u64)values % 16 == 0);
    for_elements([&](int e, int) { stored[e] = Element::nearest(given[e]); });
    stored.store(cells<Stored>(group, kVector, row, kDim));
  }
  note_assignment<Rule>(group, table, row, kDim, subwarp_lane(), kLanes);
}

HPS_KERNEL assign(AssignOp op) {
  const TableGroup group = *op.target.group;
  if (*group.fault.word) return;
  for_items_by_subwarp(op.target.list.size(), [&](i64 i) {
    const i32 row = op.target.rows[i], table = op.target.list.tables[i], source = op.sources[i];
    if (row >= 0) assign_values(group, table, row, op.values, source);
  });
}

// An assignment by key, in two kernels. The first writes nothing to the table, and the second
// writes nothing if the first has refused the values.
struct AssignByKeyOp {
  const TableGroup* group;
  const i64* keys;
  i32* tables;  // All are `table` at first. A key that is padding, or comes again, gets kPadding.
  i64 table;
  i64 count;
  const float* values;
  u32* set;  // Zeroed. A slot has bits of a key's hash, above its last position so far plus one.
  i64 set_slots;
  u32* refused;  // Zeroed.
  i64* refused_mirror;
};

HPS_FN void check_values(const AssignByKeyOp& op) {
  const i64 floats = op.count * kDim, fours = (u64)op.values % 16 ? 0 : floats / 4;
  bool fit = true;
  auto check = [&](float value) { fit &= within(value, Element::kMax); };
  for_items(fours, [&](i64 i) {
    const float4 four = __ldcs((const float4*)op.values + i);
    check(four.x), check(four.y), check(four.z), check(four.w);
  });
  for_items(floats - 4 * fours, [&](i64 i) { check(op.values[4 * fours + i]); });
  if (!fit && !atomicExch(op.refused, 1u)) *op.refused_mirror = 1;
}

// A warp in which a key repeats loads a slot before it swaps. Positions go from last to first, so
// most of a frequent key's then need no atomic.
HPS_FN void keep_last_positions(const AssignByKeyOp& op) {
  const Table& table = op.group->tables[op.table];
  const u32 position_bits = kWholeWarp >> __clz((u32)op.count | 1);
  for_items_by_warp(op.count, [&](i64 i) {
    const i64 key = i < op.count ? op.keys[op.count - 1 - i] : 0;
    u64 hash = mix(key);
    const u32 alike = __match_any_sync(kWholeWarp, (u32)hash);
    const bool repeats = __any_sync(kWholeWarp, __popc(alike) > 1);
    if (i >= op.count) return;
    const u32 own = ((u32)hash & ~position_bits) | (u32)(op.count - i);
    u32 dropped = own;
    for (; !table.pads(key); hash = hash * kGolden + 1) {  // It makes no clusters.
      u32* slot = op.set + high_product(hash, op.set_slots);
      u32 seen = repeats ? __ldcg(slot) : 0;
      if (!seen && !(seen = atomicCAS(slot, 0u, own))) return;
      if ((seen ^ own) > position_bits || op.keys[(seen & position_bits) - 1] != key) continue;
      if (seen < own) dropped = least(atomicMax(slot, own), own);
      break;
    }
    op.tables[(dropped & position_bits) - 1] = kPadding;
  });
}

// Memory bounds the one job and L2 the other, so half of the blocks start with each.
HPS_KERNEL screen_assignment(AssignByKeyOp op) {
  if (blockIdx.x % 2) check_values(op);
  keep_last_positions(op);
  if (blockIdx.x % 2 == 0) check_values(op);
}

HPS_KERNEL assign_by_key(AssignByKeyOp op) {
  if (*op.refused) return;
  const TableGroup group = *op.group;
  const bool faulty = *group.fault.word;
  const i32 table = (i32)op.table;
  for (i64 i = grid_thread(); i - threadIdx.x < op.count; i += grid_threads()) {
    const i64 key = i < op.count ? op.keys[i] : 0;
    const bool counts = i < op.count && op.tables[i] >= 0 && !faulty;
    const auto [found, taken] = counts ? search(group, key, table) : Search{kPadding, 0};
    const i32 claimed = claim_rows<true>(group, found == kMissing, key, table, taken);
    for (int lane = warp_lane() / kLanes; lane < 32; lane += 32 / kLanes) {
      const i32 row = __shfl_sync(kWholeWarp, found == kMissing ? claimed : found, lane);
      if (row >= 0) assign_values(group, table, row, op.values, i - warp_lane() + lane);
    }
  }
}
