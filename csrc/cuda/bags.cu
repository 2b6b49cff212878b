// From lengths to offsets, and from offsets to each position's bag and table.
#include "../common/plan_ops.h"
#include "block.cuh"

using namespace heterps;

constexpr int kBagsPerThread = 8;
constexpr int kBagTile = kBlock * kBagsPerThread;
constexpr int kHintSpacing = 32;  // A hint names the bag of every 32nd position.

struct OffsetsScratch {
  i64* tile_sums;
  i32* hints;
};

HPS_KERNEL sum_lengths(OffsetsOp op, OffsetsScratch scratch) {
  i64 sum = 0;
#pragma unroll
  for (int k = 0; k < kBagsPerThread; ++k) {
    const i64 bag = (i64)blockIdx.x * kBagTile + k * kBlock + threadIdx.x;
    if (bag < op.bags) sum += op.length(bag);
  }
  sum = block_scan(sum).total;
  if (threadIdx.x == 0) scratch.tile_sums[blockIdx.x] = sum;
  if (grid_thread() == 0) op.offsets[0] = op.offsets[op.bags + 1] = 0;
}

// Every block adds up all the tiles, so each knows that the total is right before it writes, and
// none waits for another.
HPS_KERNEL scan_lengths(OffsetsOp op, OffsetsScratch scratch) {
  const i64 first = (i64)blockIdx.x * kBagTile + block_warp() * 32 * kBagsPerThread + warp_lane();
  i32 lengths[kBagsPerThread];
#pragma unroll
  for (int k = 0; k < kBagsPerThread; ++k) {
    lengths[k] = first + 32 * k < op.bags ? (i32)op.length(first + 32 * k) : 0;
  }
  i64 all = 0;
  u32 earlier = 0;
  for (u32 tile = threadIdx.x; tile < gridDim.x; tile += kBlock) {
    all += scratch.tile_sums[tile];
    if (tile < blockIdx.x) earlier += (u32)scratch.tile_sums[tile];
  }
  const bool adds_up = block_scan(all).total == op.keys;
  u32 own = 0;
#pragma unroll
  for (int k = 0; k < kBagsPerThread; ++k) own += lengths[k] = adds_up ? lengths[k] : 0;
  earlier = block_scan(adds_up ? earlier : 0).total;
  i32 base = earlier + __shfl_sync(kWholeWarp, block_scan(own).before, 0);

  bool bad = !adds_up && grid_thread() == 0;
#pragma unroll
  for (int k = 0; k < kBagsPerThread; ++k) {
    const Scan<i32> scan = warp_scan(lengths[k]);
    const i32 begin = base + scan.before, end = begin + lengths[k];
    const i64 bag = first + 32 * k;
    base += scan.total;
    if (bag >= op.bags) continue;
    op.offsets[bag + 1] = end;
    bad |= op.misplaced(bag, end);
    for (i32 hint = ceil_div(begin, kHintSpacing); hint * kHintSpacing < end; ++hint) {
      scratch.hints[hint] = (i32)bag;
    }
  }
  if (bad) {
    op.offsets[op.bags + 1] = 1;
    raise_fault(op.fault, kBadLengths);
  }
}

// The last bag that begins at or before the position.
HPS_FN i32 bag_at(const ExpandOp& op, const i32* hints, i32 position) {
  if (!op.bags.offsets) return position;
  if (op.bags.bad()) return 0;
  const i32 hint = position / kHintSpacing;
  i32 low = hints[hint];
  i32 high = (hint + 1) * kHintSpacing < op.count ? hints[hint + 1] : (i32)op.bags.count - 1;
  // Where the bags are equally long, the first guess is right.
  const i32 guess = low + (i32)((i64)(high - low) * (position % kHintSpacing) / kHintSpacing);
  if (op.bags.offsets[guess] <= position && position < op.bags.offsets[guess + 1]) return guess;
  while (low < high) {
    const i32 middle = high - (high - low) / 2;
    if (op.bags.offsets[middle] <= position) low = middle; else high = middle - 1;
  }
  return low;
}

HPS_KERNEL expand(ExpandOp op, const i32* hints) {
  for_items(op.count, [&](i64 at) { op.write(at, bag_at(op, hints, (i32)at)); });
}

HPS_KERNEL divisors(DivisorsOp op) { for_items(op.bags.count, op); }
