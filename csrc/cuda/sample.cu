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

// Calls body(key, uses) on each row, with several loads in flight.
template <class Body>
HPS_FN void for_counted_rows(const CountedRows& rows, Body body) {
  constexpr int kDepth = 4;
  for (i64 first = grid_thread(); first < rows.count; first += kDepth * grid_threads()) {
    i64 keys[kDepth];
    i32 uses[kDepth];
    for_each<kDepth>([&](int i) {
      const i64 row = first + i * grid_threads(), read = least(row, rows.count - 1);
      keys[i] = rows.keys[read], uses[i] = rows.uses(read) | -(i32)(row != read);
    });
    for_each<kDepth>([&](int i) { body(keys[i], uses[i]); });
  }
}

HPS_FN Bins even_bins(const Population& population) {
  Bins bins(population);
  bins.most_uses = 0;  // It is already, and this way the compiler knows.
  return bins;
}

// The whole block calls it.
HPS_FN Bins weighted_bins(const Population& population) {
  static_assert(kFewUses == kBlock, "");
  __shared__ i64 known_weights[kFewUses];
  Bins bins(population);
  known_weights[threadIdx.x] = bins.work_out_weight(threadIdx.x);
  __syncthreads();
  bins.known_weights = known_weights;
  return bins;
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
  for_counted_rows(CountedRows(op.population), [&](i64, i32 uses) { most = max(most, uses); });
  for (int distance = 16; distance; distance /= 2) {
    most = max(most, __shfl_xor_sync(kWholeWarp, most, distance));
  }
  if (warp_lane() == 0 && most > __ldcg(op.most)) atomicMax(op.most, (i64)most);
}

HPS_KERNEL weigh_attempts(SampleOp op) {
  const Bins bins = even_bins(op.population);
  for_items(op.streams * op.batches() * kBatchAttempts,
            [&](i64 i) { op.weigh_attempt<Thread>(bins, i); });
}

// A block for each batch, a thread for each attempt, and then a warp for each draw.
HPS_KERNEL draw_evenly(SampleOp op) {
  static_assert(kBatchAttempts == kBlock, "");
  __shared__ Draw chosen[kBatchDraws];
  const Bins bins = even_bins(op.population);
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

HPS_KERNEL weigh_rows(SampleOp op) {
  const Bins bins = weighted_bins(op.population);
  for_counted_rows(CountedRows(op.population),
                   [&](i64 key, i32 uses) { op.weigh_row(bins, key, uses); });
}

HPS_KERNEL draw_by_weight(SampleOp op) {
  const Bins bins = weighted_bins(op.population);
  for_warp_items(op.streams * op.count, [&](i64 i) { op.draw_by_weight<Warp>(bins, i); });
}

HPS_KERNEL pick_keys(SampleOp op) {
  const Bins bins = weighted_bins(op.population);
  for_warp_items(op.streams * op.count, [&](i64 i) { op.pick_key<Warp>(bins, i, op.draws[i]); });
}
