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
constexpr int kTileSlots = 2 * kTile;

// The first occurrences among 32 positions, and how many come before them in their tile.
struct alignas(8) Marks {
  u32 bits;
  i32 before;
};

struct DedupScratch {
  u32* finished_tiles;  // Starts at 0.
  u32* slots;           // Start at 0. They hold ~position, so the maximum is the first occurrence.
  i64 slot_count;
  Marks* marks;
  i32* tile_bases;
};

// Adds `position` to a set, and returns the slot that its key shares. `seen` is the result of a
// first claim on `slot`.
template <class Same>
HPS_FN u32 join_set(u32* slots, u32 slot_count, u32 slot, u32 seen, u32 position, Same same) {
  while (seen && !same(~seen)) {
    slot = slot + 1 == slot_count ? 0 : slot + 1;
    seen = atomicCAS(slots + slot, 0u, ~position);
  }
  if (seen && seen < ~position) atomicMax(slots + slot, ~position);
  return slot;
}

// Leaves each position's slot in `restore`. A tile first removes its own duplicates in shared
// memory, so that a hot key reaches its global slot once a tile.
HPS_KERNEL hash_keys(DedupOp op, DedupScratch scratch) {
  __shared__ i64 keys[kTile];
  __shared__ i32 tables[kTile];
  __shared__ u32 tile_slots[kTileSlots];
  __shared__ u32 global_slots[kTile];
  const u32 base = blockIdx.x * kTile;
  for (int s = threadIdx.x; s < kTileSlots; s += kBlock) tile_slots[s] = 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    keys[i] = base + i < op.count ? op.keys[base + i] : 0;
    tables[i] = base + i < op.count ? op.table(base + i) : kPadding;
  }
  __syncthreads();

  u32 leader[kPerThread] = {}, home[kPerThread] = {}, seen[kPerThread] = {};
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    if (tables[i] < 0) continue;
    const u64 hash = key_hash(keys[i], tables[i]);
    const u32 slot = (u32)hash % kTileSlots;
    home[k] = (u32)high_product(hash, scratch.slot_count);
    leader[k] = join_set(tile_slots, kTileSlots, slot, atomicCAS(tile_slots + slot, 0u, ~i), i,
                         [&](u32 j) { return keys[j] == keys[i] && tables[j] == tables[i]; });
  }
  __syncthreads();

  // All of a thread's first claims go out before it looks at any answer.
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    leader[k] = tables[i] < 0 ? kTile : ~tile_slots[leader[k]];
    if (leader[k] == i) seen[k] = atomicCAS(scratch.slots + home[k], 0u, ~(base + i));
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    if (leader[k] != i) continue;
    global_slots[i] = join_set(scratch.slots, (u32)scratch.slot_count, home[k], seen[k], base + i,
                               [&](u32 j) { return (op.keys[j] == keys[i]) & (op.table(j) == tables[i]); });
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const u32 i = k * kBlock + threadIdx.x;
    if (base + i < op.count) op.restore[base + i] = tables[i] < 0 ? tables[i] : global_slots[leader[k]];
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
    const Marks marks = scratch.marks[first / 32];
    const i32 id = scratch.tile_bases[first / kTile] + marks.before +
                   __popc(marks.bits & lanes_below(first % 32));
    op.restore[at] = id;
    if (first == at) op.keep(id, first);
  });
}
