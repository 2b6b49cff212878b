// Numbers distinct keys in order of first occurrence.
//
// A scratch hash set holds positions, not keys: a claimed slot is compared through the input, which
// never changes, so no key is reserved and no thread waits for another.
#include "../common/hash.h"
#include "../common/plan_ops.h"
#include "block.cuh"

using namespace heterps;

constexpr int kPerThread = 4;
constexpr int kTile = kBlock * kPerThread;
constexpr int kTileSlots = 4 * kTile;  // A warp waits for its longest probe, so the load is low.

// The first occurrences among 32 positions, and how many come before them in their tile.
struct alignas(8) Firsts {
  u32 bits;
  i32 before;
};

struct DedupScratch {
  u32* finished_tiles;  // Starts at 0.
  u32* slots;           // Start at 0. They hold ~position, so the maximum is the first occurrence.
  i64 slot_count;
  Firsts* marks;
  i32* tile_bases;
};

// Adds a thread's keys to a set, and leaves in `at` the slot that each shares with its equals.
// `at` starts at their home slots, and same(k, position) compares key k with an earlier one. The
// keys probe in step, so that their loads overlap.
template <class Same>
HPS_FN void join_set(u32* slots, u32 slot_count, u32 first_position, bool (&pending)[kPerThread],
                     u32 (&at)[kPerThread], Same same) {
  bool any = false;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) any |= pending[k];
  while (any) {
    u32 seen[kPerThread];
    bool equal[kPerThread];
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      seen[k] = pending[k] ? atomicCAS(slots + at[k], 0u, ~(first_position + k * kBlock)) : 0;
    }
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      equal[k] = same(k, seen[k] ? ~seen[k] : 0);  // A branch here would make the loads take turns.
    }
    any = false;
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      const u32 own = ~(first_position + k * kBlock);
      if (seen[k] && equal[k] && seen[k] < own) atomicMax(slots + at[k], own);
      any |= pending[k] = seen[k] && !equal[k];
      if (pending[k]) at[k] = at[k] + 1 == slot_count ? 0 : at[k] + 1;
    }
  }
}

// Leaves each position's slot in `restore`. A tile first removes its own duplicates in shared
// memory, so that a hot key reaches its global slot once a tile.
HPS_KERNEL hash_keys(DedupOp op, DedupScratch scratch) {
  __shared__ i64 keys[kTile];
  __shared__ i32 tables[kTile];
  __shared__ u32 tile_slots[kTileSlots];
  __shared__ u32 global_slots[kTile];
  const u32 base = blockIdx.x * kTile;
  i64 key[kPerThread];
  i32 table[kPerThread];
  u32 leader[kPerThread], slot[kPerThread];
  bool pending[kPerThread];
  for (int s = threadIdx.x; s < kTileSlots; s += kBlock) tile_slots[s] = 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    keys[i] = key[k] = base + i < op.count ? op.keys[base + i] : 0;
    tables[i] = table[k] = base + i < op.count ? op.table(base + i) : kPadding;
    const u64 hash = key_hash(key[k], table[k]);
    leader[k] = (u32)hash % kTileSlots;
    slot[k] = (u32)high_product(hash, scratch.slot_count);
    pending[k] = table[k] >= 0;
  }
  __syncthreads();
  join_set(tile_slots, kTileSlots, threadIdx.x, pending, leader,
           [&](int k, u32 i) { return (keys[i] == key[k]) & (tables[i] == table[k]); });
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    leader[k] = table[k] < 0 ? kTile : ~tile_slots[leader[k]];
    pending[k] = leader[k] == k * kBlock + threadIdx.x;
  }
  join_set(scratch.slots, (u32)scratch.slot_count, base + threadIdx.x, pending, slot,
           [&](int k, u32 i) { return (op.keys[i] == key[k]) & (op.table(i) == table[k]); });
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) global_slots[k * kBlock + threadIdx.x] = slot[k];
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 position = base + k * kBlock + threadIdx.x;
    if (position >= op.count) break;
    op.restore[position] = table[k] < 0 ? table[k] : global_slots[leader[k]];
  }
}

// Turns the tiles' counts into their bases.
HPS_FN void scan_tiles(const DedupOp& op, i32* tile_bases) {
  const u32 share = ceil_div<u32>(gridDim.x, kBlock);
  const u32 begin = threadIdx.x * share, end = least(begin + share, gridDim.x);
  i32 own = 0;
  for (u32 tile = begin; tile < end; ++tile) own += __ldcg(tile_bases + tile);
  Scan<i32> scan = block_scan(own);
  for (u32 tile = begin; tile < end; ++tile) {
    const i32 firsts = __ldcg(tile_bases + tile);
    tile_bases[tile] = scan.before;
    scan.before += firsts;
  }
  if (threadIdx.x == 0) *op.distinct_count = scan.total;
}

// Replaces each slot in `restore` by the key's first position, and marks and counts those.
HPS_KERNEL mark_firsts(DedupOp op, DedupScratch scratch) {
  static_assert(kTile == 32 * 32, "one warp scans a tile's words");
  __shared__ u32 words[32];
  __shared__ bool last_tile;
  const i32 base = blockIdx.x * kTile + threadIdx.x;
  i32 first[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    first[k] = base + k * kBlock < op.count ? op.restore[base + k * kBlock] : kPadding;
    if (first[k] >= 0) first[k] = ~scratch.slots[first[k]];
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (first[k] >= 0) op.restore[base + k * kBlock] = first[k];
    const u32 bits = __ballot_sync(kWholeWarp, first[k] == base + k * kBlock);
    if (warp_lane() == 0) words[k * kWarps + block_warp()] = bits;
  }
  __syncthreads();
  if (block_warp() == 0) {
    const Scan<i32> scan = warp_scan<i32>(__popc(words[warp_lane()]));
    scratch.marks[blockIdx.x * 32 + warp_lane()] = {words[warp_lane()], scan.before};
    if (warp_lane() == 0) {
      scratch.tile_bases[blockIdx.x] = scan.total;
      __threadfence();  // The count must be visible before the tile is reported finished,
      last_tile = atomicAdd(scratch.finished_tiles, 1u) == gridDim.x - 1;
      __threadfence();  // and the last tile must read the counts after that report.
    }
  }
  __syncthreads();
  if (last_tile) scan_tiles(op, scratch.tile_bases);
}

HPS_KERNEL number_keys(DedupOp op, DedupScratch scratch) {
  const i32 distinct = *op.distinct_count;
  for_items(op.count, [&](i64 at) {
    const i32 first = op.restore[at];
    if (at >= distinct) op.distinct_tables[at] = kPadding;
    if (first < 0) return;
    const Firsts marks = scratch.marks[first / 32];
    const i32 id = scratch.tile_bases[first / kTile] + marks.before +
                   __popc(marks.bits & lanes_below(first % 32));
    op.restore[at] = id;
    if (first == at) op.keep(id, first);
  });
}
