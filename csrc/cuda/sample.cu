// Drawing keys from a table.
#include "../common/sample_ops.h"
#include "block.cuh"

using namespace heterps;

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
  for_items(op.streams * op.batches() * kBatchAttempts, [&](i64 i) { op.weigh_attempt(bins, i); });
}

// A block for each batch, and a thread for each attempt.
HPS_KERNEL draw_evenly(SampleOp op) {
  static_assert(kBatchAttempts == kBlock, "");
  __shared__ Draw chosen[kBatchDraws];
  const Bins bins(op.population);
  const Draw tried = op.attempt(bins, blockIdx.x, threadIdx.x);
  const bool succeeds = bins.rows && op.succeeds(bins, blockIdx.x, threadIdx.x, tried);
  const Scan<i32> successes = block_scan<i32>(succeeds);
  if (succeeds && successes.before < kBatchDraws) chosen[successes.before] = tried;
  __syncthreads();
  // The picks' loops differ in length, so they are spread over the warps.
  constexpr int kSpacing = kBlock / kBatchDraws;
  if (threadIdx.x % kSpacing) return;
  const int place = threadIdx.x / kSpacing;
  op.deliver_in_batch(bins, blockIdx.x, place,
                      successes.total ? chosen[place % successes.total] : op.nothing());
}

HPS_KERNEL weigh_bins(SampleOp op) {
  const Bins bins(op.population);
  for_items(op.population.most_bins, [&](i64 bin) { op.bin_weights[bin] = bins.weigh(bin); });
}

HPS_KERNEL draw_by_weight(SampleOp op) {
  const Bins bins(op.population);
  for_items(op.streams * op.count, [&](i64 i) { op.draw_by_weight(bins, i); });
}

HPS_KERNEL pick_keys(SampleOp op) {
  const Bins bins(op.population);
  for_items(op.streams * op.count, [&](i64 i) { op.pick_key(bins, i, op.draws[i]); });
}
