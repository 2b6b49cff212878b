// Sorts keys into parts, one for each peer, and keeps their order within each: a counting sort.
#include "../common/exchange_ops.h"
#include "block.cuh"

using namespace heterps;

constexpr int kMostParts = 2048;
constexpr int kRounds = 4;
constexpr int kPartitionTile = kBlock * kRounds;

struct PartitionScratch {
  i32* totals;   // [part]
  i32* offsets;  // [part][tile]
};

HPS_FN i64 tiles_of(const PartitionOp& op) {
  return max(ceil_div<i64>(op.list.size(), kPartitionTile), 1ll);
}

// Each warp has consecutive keys, 32 a round.
HPS_FN i64 key_number(i64 tile, int round) {
  return tile * kPartitionTile + (block_warp() * kRounds + round) * 32 + warp_lane();
}

// Leaves in `slots` each key's part, and above that its rank among its tile's keys for the part.
HPS_KERNEL count_parts(PartitionOp op, PartitionScratch scratch) {
  follow();
  __shared__ u16 counts[kWarps][kMostParts];
  const i64 keys = op.list.size(), tiles = tiles_of(op);
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    u16* own = counts[block_warp()];
    i32 parts[kRounds], ranks[kRounds];
    for_each<kRounds>([&](int r) {
      parts[r] = key_number(tile, r) < keys ? op.part(key_number(tile, r)) : (i32)op.parts;
    });
    for (int part = warp_lane(); part <= op.parts; part += 32) own[part] = 0;
    for_each<kRounds>([&](int r) {
      __syncwarp();  // A round reads what the one before wrote,
      const u32 peers = __match_any_sync(kWholeWarp, parts[r]);
      ranks[r] = own[parts[r]] + __popc(peers & lanes_below(warp_lane()));
      __syncwarp();  // and all peers read the count before the last of them raises it.
      if (peers >> warp_lane() == 1) own[parts[r]] = ranks[r] + 1;
    });
    __syncthreads();
    for (int part = threadIdx.x; part < op.parts; part += kBlock) {
      u16 before = 0;
      for_each<kWarps>([&](int warp) {
        const u16 count = counts[warp][part];
        counts[warp][part] = before;
        before += count;
      });
      scratch.offsets[part * tiles + tile] = before;
    }
    __syncthreads();
    for_each<kRounds>([&](int r) {
      if (key_number(tile, r) >= keys) return;
      op.slots[key_number(tile, r)] = (own[parts[r]] + ranks[r]) * kMostParts + parts[r];
    });
    __syncwarp();  // The next tile clears the counts.
  }
}

// A block for each part.
HPS_KERNEL scan_parts(PartitionOp op, PartitionScratch scratch) {
  follow();
  const i64 tiles = tiles_of(op);
  i32 *offsets = scratch.offsets + blockIdx.x * tiles, total = 0;
  for (i64 tile = threadIdx.x; tile - threadIdx.x < tiles; tile += kBlock) {
    const Scan<i32> scan = block_scan(tile < tiles ? offsets[tile] : 0);
    if (tile < tiles) offsets[tile] = total + scan.before;
    total += scan.total;
  }
  if (threadIdx.x == 0) scratch.totals[blockIdx.x] = total;
}

HPS_KERNEL pack_keys(PartitionOp op, PartitionScratch scratch) {
  follow();
  __shared__ i32 starts[kMostParts];
  const i64 keys = op.list.size(), tiles = tiles_of(op);
  if (blockIdx.x && (i64)blockIdx.x * kBlock >= keys) return;
  for (i32 part = threadIdx.x, total = 0; part - (i32)threadIdx.x <= op.parts; part += kBlock) {
    const Scan<i32> scan = block_scan(part < op.parts ? scratch.totals[part] : 0);
    starts[part] = total + scan.before;
    if (blockIdx.x == 0 && part <= op.parts) op.starts[part] = starts[part];
    total += scan.total;
  }
  __syncthreads();
  for_items(keys, [&](i64 i) {
    const i32 part = op.slots[i] % kMostParts, rank = op.slots[i] / kMostParts;
    op.pack((i32)i, starts[part] + scratch.offsets[part * tiles + i / kPartitionTile] + rank);
  });
}
