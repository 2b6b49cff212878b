// Bringing rows into device slots. The first three kernels make up `assign_slots`.
//
// Each 64 KiB of host memory that a kernel touches needs an address translation, and these cost
// half as much in ascending order. So a counting sort puts the misses in order of host slot.
#include "../common/tier_ops.h"
#include "claims.cuh"
#include "wait.cuh"

using namespace heterps;

// A finer order gains nothing. Bucket 0 is for uninitialized rows. heterps/backend/tier_ops.py
// allocates the buckets.
constexpr int kBuckets = 2048;

// Only a bug could keep a search for victims going this long, and a trap is better than a hang.
constexpr i64 kPatience = 60'000'000'000;

HPS_FN i32 bucket_of(const Tiers& tiers, i32 place) {
  if (place == kUninitialized) return 0;
  return 1 + (u32)(place - kFirstHostSlot) / (u32)(tiers.host.size / (kBuckets - 1) + 1);
}

// A miss leaves its rank within its bucket in `slots`, as a number below kMissing. The function is
// its own inverse.
HPS_FN i32 as_rank(i32 number) { return kMissing - 1 - number; }

HPS_KERNEL touch_slots(AssignSlotsOp op, i32* buckets) {
  const Tiers tiers = *op.group->tiers;
  const i64 count = op.size();
  i32 hits = 0;
  for_items(count, [&](i64 i) {
    const i32 place = op.touch(tiers, i);
    hits += on_device(place);
    if (op.reaches(place)) op.slots[i] = as_rank(atomicAdd(buckets + bucket_of(tiers, place), 1));
  });
  const i32 total = block_scan(hits).total;
  if (!threadIdx.x && total && op.use == kLookup) atomic_add(&tiers.counts->device_hits, total);
}

HPS_KERNEL list_misses(AssignSlotsOp op, const i32* buckets) {
  constexpr int kShare = kBuckets / kBlock;
  __shared__ i32 starts[kBuckets];
  const Tiers tiers = *op.group->tiers;
  i32 counts[kShare], own = 0;
#pragma unroll
  for (int k = 0; k < kShare; ++k) own += counts[k] = buckets[kShare * threadIdx.x + k];
  Scan<i32> scan = block_scan(own);
  const MoveCounts moving = {scan.total, buckets[0], (i32)tiers.counts->device,
                             (i32)tiers.counts->host};
  if (grid_thread() == 0) *op.move_counts = moving;
  if (!moving.misses) return;
#pragma unroll
  for (int k = 0; k < kShare; scan.before += counts[k++]) {
    starts[kShare * threadIdx.x + k] = scan.before;
  }
  __syncthreads();
  for_items(op.size(), [&](i64 i) {
    if (op.slots[i] >= kMissing) return;
    const i32 bucket = bucket_of(tiers, place_of(*op.group, op.rows[i]));
    op.list_miss(tiers, moving, starts[bucket] + as_rank(op.slots[i]), (i32)i);
  });
}

// The warp looks at 32 device slots at a time, until each lane that wants a victim has one.
HPS_FN i32 next_victims(const AssignSlotsOp& op, const Tiers& tiers, bool wanted) {
  i32 own = kFree;
  i64 in_vain = 0;
  const i64 start = now();
  while (const u32 wanting = __ballot_sync(kWholeWarp, wanted && own == kFree)) {
    const i64 tick = take_tickets(&tiers.counts->hand, kWholeWarp, 1);
    const i32 slot = tick % tiers.device.size, state = __ldcg(tiers.states + slot);
    const bool yields = op.yields(tiers, tick, slot, state, in_vain);
    const u32 below = lanes_below(warp_lane());
    const bool tries = __popc(__ballot_sync(kWholeWarp, yields) & below) < __popc(wanting);
    const bool won =
        yields && tries && atomic_cas(tiers.states + slot, state, op.arrived()) == state;
    u32 winners = __ballot_sync(kWholeWarp, won);
    in_vain = winners ? 0 : in_vain + 32;
    for (int earlier = __popc(wanting & below); earlier; --earlier) winners &= winners - 1;
    const i32 offered = __shfl_sync(kWholeWarp, slot, winners ? __ffs(winners) - 1 : 0);
    if (winners && wanted && own == kFree) own = offered;
    if (now() - start > kPatience) __trap();
  }
  return own;
}

HPS_KERNEL take_slots(AssignSlotsOp op, i32* buckets) {
  const Tiers tiers = *op.group->tiers;
  const MoveCounts moving = *op.move_counts;
  if (!moving.misses) return;
  for_items(kBuckets, [&](i64 bucket) { buckets[bucket] = 0; });
  if (grid_thread() == 0) op.update_counts(tiers, moving);
  for_items_by_warp(moving.misses, [&](i64 j) {
    const bool evicts = j < moving.misses && j >= op.free_slots(tiers, moving);
    const i32 victim = next_victims(op, tiers, evicts);
    if (j < moving.misses) op.assign(tiers, moving, (i32)j, evicts ? victim : op.moves.slots[j]);
  });
}

// One chunk of a record, as it lies in the device slots. A column's last chunk may be short.
struct Part {
  char* first;
  i32 stride, bytes;

  static HPS_FN Part of(const Tiers& tiers, i32 chunk) {
    i32 offset = chunk * kChunkBytes;
    Part part = {};
#pragma unroll
    for (int c = 0; c < kMovingColumns; ++c) {
      const i32 bytes = (i32)tiers.column_bytes[c];
      if (offset >= 0 && offset < bytes) {
        part = {(char*)tiers.cache->columns[c] + offset, bytes, bytes - offset};
      }
      offset -= ceil_div(bytes, kChunkBytes) * kChunkBytes;
    }
    return part;
  }

  HPS_FN uint4 load(i32 slot) const {
    const char* at = first + (i64)slot * stride;
    if (stride % kChunkBytes == 0) return *(const uint4*)at;
    u32 words[4] = {};
#pragma unroll
    for (int k = 0; k < kChunkBytes / 2; ++k) {
      if (2 * k < bytes) words[k / 2] |= (u32)((const u16*)at)[k] << 16 * (k % 2);
    }
    return {words[0], words[1], words[2], words[3]};
  }
  HPS_FN void store(i32 slot, uint4 value) const {
    char* at = first + (i64)slot * stride;
    if (stride % kChunkBytes == 0) return (void)(*(uint4*)at = value);
    const u32 words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int k = 0; k < kChunkBytes / 2; ++k) {
      if (2 * k < bytes) ((u16*)at)[k] = (u16)(words[k / 2] >> 16 * (k % 2));
    }
  }
};

// Few blocks run, so each thread keeps a chunk of this many records on its way.
constexpr int kInFlight = 12;

// A thread reads a chunk of a host slot before it writes there, so no other need wait for it.
HPS_KERNEL swap(SwapOp op) {
  const Tiers tiers = *op.tiers;
  const i32 chunks = (i32)tiers.record_bytes / kChunkBytes, width = least(chunks, kBlock);
  const i32 abreast = kBlock / width, own = threadIdx.x / width, span = kInFlight * abreast;
  const i64 count = op.size();
  for (i64 start = (i64)blockIdx.x * span; start < count; start += gridDim.x * span) {
    const i64 end = least(start + span, count);
    i32 slots[kInFlight], from[kInFlight], to[kInFlight];
    for_each<kInFlight>([&](int k) {
      const i64 j = start + k * abreast + own;
      slots[k] = from[k] = to[k] = kFree;
      if (own >= abreast || j >= end) return;
      slots[k] = op.moves.slots[j], from[k] = op.moves.from[j], to[k] = op.moves.to[j];
    });
    for (i32 chunk = threadIdx.x % width; chunk < chunks; chunk += width) {
      const Part part = Part::of(tiers, chunk);
      uint4* const records = (uint4*)tiers.records + chunk;
      uint4 coming[kInFlight], going[kInFlight];
      for_each<kInFlight>([&](int k) {
        if (from[k] != kFree) coming[k] = records[(i64)from[k] * chunks];
      });
      for_each<kInFlight>([&](int k) {
        if (to[k] != kFree) going[k] = part.load(slots[k]);
      });
      for_each<kInFlight>([&](int k) {
        if (from[k] != kFree) part.store(slots[k], coming[k]);
        if (to[k] != kFree) records[(i64)to[k] * chunks] = going[k];
      });
    }
    for (i64 j = start + threadIdx.x; j < end; j += kBlock) op.record_row(tiers, j);
  }
}

HPS_KERNEL pass_marks(PassMarksOp op) { for_items(op.slots, op); }
