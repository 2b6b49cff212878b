// Loading the rows of a subwarp's keys.
//
// Reaching a key's row takes a chain of dependent loads, so the lanes of a subwarp each follow one
// chain, and then pass the results round. A warp's subwarps go round together.
#pragma once

#include "../common/pull_ops.h"
#include "output.cuh"
#include "probe.cuh"

namespace heterps {

// Rows that a subwarp loads before it uses the first. Those that it adds up mostly come from the
// cache, and gain by more.
constexpr int kCopyDepth = kLaneFloats <= 4 ? 4 : kLaneFloats <= 8 ? 2 : 1;
constexpr int kSumDepth = kLaneFloats <= 4 ? 4 : kLaneFloats <= 16 ? 2 : 1;

// It is rarely called, and long.
__device__ __noinline__ RowShare initial_share(const Table* table, i64 key) {
  RowShare values;
  values.draw(*table, key);
  return values;
}

// Where one key's vector is. A key that `is_new` has no row yet, and reads its initial value.
struct Place {
  i32 row = kPadding;
  bool is_new = false;
  i32 table;
  i64 key;
};

// Calls body(lane, row, vector) for the lanes of the subwarp in turn, until no subwarp has more.
// The vector is zeros where there is none.
template <int kDepth, bool kMayBeNew, class Body>
HPS_FN void for_rows(const TableGroup* group, const Stored* vectors, const Place& own, bool present,
                     Body body) {
  constexpr int kBatch = kDepth < kLanes ? kDepth : kLanes;
  const u32 presents = __ballot_sync(kWholeWarp, present);
  constexpr bool kDraws = kMayBeNew && kCodeBits<Element> == 0;
  const u32 new_lanes = kDraws ? __ballot_sync(kWholeWarp, own.is_new) : 0;
#pragma unroll 1
  for (int done = 0; done < kLanes && (presents & from_each_subwarp(done)); done += kBatch) {
    i32 rows[kBatch];
    RowShare values[kBatch];
    for_each<kBatch>([&](int k) {
      rows[k] = from_subwarp_lane(own.row, done + k);
      values[k].clear();
      if (rows[k] >= 0) values[k].load(vectors, rows[k]);
    });
    for_each<kBatch>([&](int k) {
      if (const u32 lanes = new_lanes & in_each_subwarp(done + k)) {
        const Table* table = group->tables + from_subwarp_lane(own.table, done + k);
        const i64 key = from_subwarp_lane(own.key, done + k);
        if (lanes & subwarp_mask()) values[k] = initial_share(table, key);
      }
      body(done + k, rows[k], values[k]);
    });
  }
}

// As many as fit with few spills, and as many for a kernel that needs fewer registers.
constexpr int kGatherBlocks = kLaneFloats <= 4 ? 5 : kLaneFloats <= 16 ? 4 : 1;
constexpr int kLeanGatherBlocks = kLaneFloats <= 4 ? 6 : kGatherBlocks;

}  // namespace heterps
