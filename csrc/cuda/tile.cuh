// Makes the runs of one tile, in shared memory.
#pragma once

#include "../common/hash.h"
#include "runs.cuh"

namespace heterps {

constexpr int kTileSlotBits = kTileBits + 1;

struct Tile {
  i64 keys[kTile];
  i32 tables[kTile];
  u32 runs[kTile];  // paired(its length - 1, its first place)
  union {
    u32 slots[1 << kTileSlotBits];
    u64 counts[kTile + 1];  // By leader, with a byte for each warp.
  };

  HPS_FN void clear() {
    static_assert(sizeof slots == kTile * sizeof *counts, "");
    for_each<kPerThread>([&](int k) { counts[k * kBlock + threadIdx.x] = 0; });
  }

  // Each warp has consecutive places, 32 at a time.
  static HPS_FN u32 place(int k) { return (block_warp() * kPerThread + k) * 32 + warp_lane(); }
};

// The first place in the tile that has each key, or kTile for a negative table. In each round, the
// earliest of the keys that meet in a slot takes it, and the others try again with another hash.
HPS_FN void find_leaders(Tile& tile, const i64 (&keys)[kPerThread],
                         const i32 (&tables)[kPerThread], u32 (&leaders)[kPerThread]) {
  u32* slots = tile.slots;
  bool pending[kPerThread], any = false;
  tile.clear();
  for_each<kPerThread>([&](int k) {
    leaders[k] = kTile;
    any |= pending[k] = tables[k] >= 0;
  });
  u64 factor = kGolden;
  for (u32 round = 1; __syncthreads_or(any); ++round, factor *= kGolden) {
    u32 at[kPerThread];
    for_each<kPerThread>([&](int k) {
      at[k] = ((u32)(keys[k] * factor >> 32) + tables[k] * (u32)factor) >> (32 - kTileSlotBits);
      if (pending[k]) atomicMax(slots + at[k], paired(round, kTile - 1 - Tile::place(k)));
    });
    __syncthreads();
    any = false;
    for_each<kPerThread>([&](int k) {
      if (!pending[k]) return;
      const u32 leader = leaders[k] = kTile - 1 - low_of(slots[at[k]]);
      any |= pending[k] = (tile.keys[leader] != keys[k]) | (tile.tables[leader] != tables[k]);
    });
  }
}

HPS_FN u32 sum_of_bytes(u64 bytes) {
  return __dp4a((u32)bytes, 0x01010101u, __dp4a((u32)(bytes >> 32), 0x01010101u, 0u));
}

// Gives each key its run and its rank in that run, lists the tile's runs, and returns how many
// there are.
HPS_FN u32 make_runs(Tile& tile, const u32 (&leaders)[kPerThread], u32 (&run_of)[kPerThread]) {
  static_assert(kWarps == 8 && kTile == 32 * 32, "a byte for each warp, a word for each lane");
  __shared__ u32 leading[32];
  u64* counts = tile.counts;
  tile.clear();
  __syncthreads();
  u32 peers[kPerThread], ranks[kPerThread];
  for_each<kPerThread>([&](int k) { peers[k] = __match_any_sync(kWholeWarp, leaders[k]); });
  for_each<kPerThread>([&](int k) {
    u8& count = ((u8*)(counts + leaders[k]))[block_warp()];
    const u32 lanes = __ballot_sync(kWholeWarp, leaders[k] == Tile::place(k));
    ranks[k] = count + __popc(peers[k] & lanes_below(warp_lane()));
    __syncwarp();  // All peers read the count before the last of them raises it,
    if (peers[k] >> warp_lane() == 1) count = ranks[k] + 1;
    if (warp_lane() == 0) leading[Tile::place(k) / 32] = lanes;
    __syncwarp();  // and the next round reads it afterwards.
  });
  __syncthreads();
  const u32 own_word = leading[warp_lane()];
  const Scan<u32> scan = warp_scan<u32>(__popc(own_word));
  for_each<kPerThread>([&](int k) {
    const u32 word = __shfl_sync(kWholeWarp, own_word, leaders[k] / 32);
    const u32 run = __shfl_sync(kWholeWarp, scan.before, leaders[k] / 32) +
                    __popc(word & lanes_below(leaders[k] % 32));
    const u64 by_warp = counts[leaders[k]];
    run_of[k] = paired(run, ranks[k] + sum_of_bytes(by_warp & ((1ull << 8 * block_warp()) - 1)));
    if (leaders[k] != Tile::place(k)) return;
    tile.runs[run] = paired(sum_of_bytes(by_warp) - 1, leaders[k]);
  });
  __syncthreads();
  return scan.total;
}

}  // namespace heterps
