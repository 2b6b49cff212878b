// Drawing keys from a table.
#include "../common/sample_ops.h"
#include "block.cuh"

using namespace heterps;

using Thread = OneThread<8>;

struct Warp {
  static constexpr int kSize = 32, kDepth = 1;
  static HPS_FN int lane() { return warp_lane(); }
  static HPS_FN bool any(bool own) { return __any_sync(kWholeWarp, own); }
  static HPS_FN i64 sum(i64 own) { return warp_scan(own).total; }
  static HPS_FN DrawnKey first(bool has, DrawnKey own) {
    const int from = __ffs(__ballot_sync(kWholeWarp, has)) - 1;
    return {__shfl_sync(kWholeWarp, own.key, from), __shfl_sync(kWholeWarp, own.weight, from)};
  }
};

template <class Body>
HPS_FN void for_warp_items(i64 count, Body body) {
  for (i64 i = grid_thread() / 32; i < count; i += grid_threads() / 32) body(i);
}

HPS_KERNEL copy_keys(Population op) {
  const Slot* slots = op.group->slots;
  if (grid_thread() == 0) report_counts(*op.group);
  if (const i64 copied = op.copy_slots()) {
    for_items(op.group->slot_count, [&](i64 i) {
      op.copy_key(recast<Slot>(__ldcs((const uint4*)(slots + i))), copied);
    });
  }
}

HPS_KERNEL most_uses(MostUsesOp op) {
  i32 most = 0;
  for_items(op.population.group->capacity,
            [&](i64 row) { most = max(most, op.population.uses(row)); });
  for (int distance = 16; distance; distance /= 2) {
    most = max(most, __shfl_xor_sync(kWholeWarp, most, distance));
  }
  if (warp_lane() == 0 && most) atomicMax(op.most, (i64)most);
}

HPS_KERNEL weigh_attempts(SampleOp op) {
  const Bins bins(op.population);
  for_items(op.streams * op.batches() * kBatchAttempts,
            [&](i64 i) { op.weigh_attempt<Thread>(bins, i); });
}

// A block for each batch, a thread for each attempt, and then a warp for each draw.
HPS_KERNEL draw_evenly(SampleOp op) {
  static_assert(kBatchAttempts == kBlock, "");
  __shared__ Draw chosen[kBatchDraws];
  Bins bins(op.population);
  bins.most_uses = 0;  // It is already, and this way the compiler knows.
  const Draw tried = op.attempt(bins, blockIdx.x, threadIdx.x);
  const bool succeeds = bins.rows && op.succeeds<Thread>(bins, blockIdx.x, threadIdx.x, tried);
  const Scan<i32> successes = block_scan<i32>(succeeds);
  if (succeeds && successes.before < kBatchDraws) chosen[successes.before] = tried;
  __syncthreads();
#pragma unroll 1
  for (int place = block_warp(); place < kBatchDraws; place += kWarps) {
    op.draw_in_batch<Warp>(bins, blockIdx.x, place, chosen, successes.total);
  }
}

HPS_KERNEL weigh_bins(SampleOp op) {
  static_assert(kFewUses == kBlock, "");
  __shared__ i64 known_weights[kFewUses];
  Bins bins(op.population);
  known_weights[threadIdx.x] = bins.weight_of_uses(threadIdx.x);
  __syncthreads();
  bins.known_weights = known_weights;
  for_warp_items(op.population.most_bins, [&](i64 bin) {
    const i64 weight = bins.weigh<Warp>(bin);
    if (warp_lane() == 0) op.bin_weights[bin] = weight;
  });
}

HPS_KERNEL draw_by_weight(SampleOp op) {
  const Bins bins(op.population);
  for_warp_items(op.streams * op.count, [&](i64 i) { op.draw_by_weight<Warp>(bins, i); });
}

HPS_KERNEL pick_keys(SampleOp op) {
  const Bins bins(op.population);
  for_warp_items(op.streams * op.count, [&](i64 i) { op.pick_key<Warp>(bins, i, op.draws[i]); });
}
