// From lengths to offsets, and from offsets to each position's bag and table.
#include "../common/batch_ops.h"
#include "block.cuh"

using namespace heterps;

constexpr int kBagTile = 2048;  // The bags that one block sums and scans.
constexpr int kBagsPerThread = kBagTile / kBlock;
constexpr int kLeastHintBits = 5;

// Hints name the bag of every 2^bits-th position. One thread writes all of a bag's, so they lie
// farther apart where bags are long.
HPS_FN int hint_bits(i64 keys, i64 bags) {
  return least(kLeastHintBits + 32 - __clz((u32)keys / max((u32)bags, 1u) / 8), 30);
}

// It is set in a tile's sum unless each of its bags has one key.
constexpr int kUnevenBit = 62;

struct OffsetsScratch {
  i64* tile_sums;
  i32* hints;
};

// A thread has consecutive bags. A length out of range is one that cannot add up.
HPS_FN void load_lengths(const OffsetsOp& op, i32 (&lengths)[kBagsPerThread]) {
  const i64 first = grid_thread() * kBagsPerThread;
  auto load = [&](auto* given) {
    for_each<kBagsPerThread>([&](int k) {
      const auto length = first + k < op.bags ? given[first + k] : 0;
      lengths[k] = (u64)length > (u64)op.keys ? (i32)op.keys + 1 : (i32)length;
    });
  };
  op.length_bytes == 8 ? load((const i64*)op.lengths) : load((const i32*)op.lengths);
}

HPS_FN void store_offsets(const OffsetsOp& op, const i32 (&begins)[kBagsPerThread]) {
  const i64 first = grid_thread() * kBagsPerThread;
  if (first + kBagsPerThread <= op.bags + 1) {
    for_each<kBagsPerThread / 4>([&](int k) {
      const u32* four = (const u32*)begins + 4 * k;
      ((uint4*)(op.offsets + first))[k] = {four[0], four[1], four[2], four[3]};
    });
  } else {
    for_each<kBagsPerThread>([&](int k) {
      if (first + k <= op.bags) op.offsets[first + k] = begins[k];
    });
  }
}

HPS_FN bool may_have_one_key_each(const OffsetsOp& op) { return op.keys == op.bags && !op.ends; }

// If each bag may have one key, it also writes the offsets that would follow.
HPS_KERNEL sum_lengths(OffsetsOp op, OffsetsScratch scratch) {
  follow();
  i32 lengths[kBagsPerThread], begins[kBagsPerThread];
  load_lengths(op, lengths);
  const i64 first = grid_thread() * kBagsPerThread;
  i64 sum = 0;
  bool uneven = false;
  for_each<kBagsPerThread>([&](int k) {
    sum += lengths[k];
    uneven |= first + k < op.bags && lengths[k] != 1;
    begins[k] = (i32)(first + k);
  });
  if (may_have_one_key_each(op)) store_offsets(op, begins);
  uneven = __syncthreads_or(uneven);
  sum = uneven ? block_scan(sum).total : least<i64>(op.bags - first, kBagTile);
  if (threadIdx.x == 0) scratch.tile_sums[blockIdx.x] = sum | (i64)uneven << kUnevenBit;
  if (grid_thread() == 0) op.offsets[op.bags + 1] = kSound;
}

// Every block adds up the tiles before it, so none waits for another. Offsets stop at the number of
// keys, and the last block finds out whether the total is right.
HPS_KERNEL scan_lengths(OffsetsOp op, OffsetsScratch scratch) {
  follow();
  if (may_have_one_key_each(op)) {
    i64 all = 0;
    for (u32 tile = threadIdx.x; tile < gridDim.x; tile += kBlock) all |= scratch.tile_sums[tile];
    if (!__syncthreads_or(all >> kUnevenBit)) {
      if (grid_thread() == 0) op.offsets[op.bags + 1] = kOneKeyEach;
      return;
    }
  }
  i32 lengths[kBagsPerThread];
  load_lengths(op, lengths);
  const u64 most = op.keys + 1;
  u64 earlier = 0, own = 0;
  for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += kBlock) {
    earlier += scratch.tile_sums[tile] & ~(1ll << kUnevenBit);
  }
  for_each<kBagsPerThread>([&](int k) { own += lengths[k]; });
  earlier = block_scan(earlier).total;
  u32 end = (u32)least(earlier + block_scan(own).before, most);

  const i64 first = grid_thread() * kBagsPerThread;
  i32 begins[kBagsPerThread];
  const int bits = hint_bits(op.keys, op.bags);
  bool bad = false;
  for_each<kBagsPerThread>([&](int k) {
    bad |= first + k == op.bags && end != op.keys;
    begins[k] = least<u32>(end, op.keys);
    end = least<u32>(end + lengths[k], most);
    for (u32 hint = (begins[k] + (1u << bits) - 1) >> bits; hint << bits < end; ++hint) {
      scratch.hints[hint] = (i32)(first + k);
    }
  });
  if (op.ends) {
    for_each<kBagsPerThread>([&](int k) {
      bad |= first + k < op.bags && op.misplaced(first + k, (i64)begins[k] + lengths[k]);
    });
  }
  store_offsets(op, begins);
  if (bad) {
    op.offsets[op.bags + 1] = kUnsound;
    raise_fault(op.fault, kBadLengths);
  }
}

// The last bag that begins at or before the position, given two bags on either side of it.
HPS_FN i32 search(const i32* offsets, i32 low, i32 high, i32 position) {
  while (low < high) {
    const i32 middle = high - (high - low) / 2;
    if (offsets[middle] <= position) low = middle; else high = middle - 1;
  }
  return low;
}

// The positions that one block expands. A thread has several, so that their loads overlap.
constexpr int kExpandTile = 1024;
constexpr int kExpanded = kExpandTile / kBlock;

HPS_KERNEL expand(ExpandOp op, const i32* hints) {
  follow();
  const i32 count = (i32)op.count;
  const i32* offsets = op.bags.has_one_key_each() ? nullptr : op.bags.offsets;
  auto position = [&](int k) {
    return least<i32>((blockIdx.x * kExpanded + k) * kBlock + threadIdx.x, count - 1);
  };
  if (!count) return;
  const bool bad = op.bags.bad();
  i32 bags[kExpanded], tables[kExpanded];
  for_each<kExpanded>([&](int k) { bags[k] = offsets ? 0 : position(k); });
  if (offsets && !bad) {
    i32 lows[kExpanded], highs[kExpanded];
    bool right[kExpanded];
    const int bits = hint_bits(count, op.bags.count);
    for_each<kExpanded>([&](int k) {
      const u32 hint = position(k) >> bits;
      lows[k] = hints[hint];
      highs[k] = (hint + 1) << bits < count ? hints[hint + 1] : (i32)op.bags.count - 1;
    });
    for_each<kExpanded>([&](int k) {  // Among equally long bags, this guess is mostly right.
      const u64 span = highs[k] - lows[k];
      bags[k] = lows[k] + (i32)(span * (position(k) & ((1 << bits) - 1)) >> bits);
      right[k] = (offsets[bags[k]] <= position(k)) & (position(k) < offsets[bags[k] + 1]);
    });
    for_each<kExpanded>([&](int k) {
      if (!right[k]) bags[k] = search(offsets, lows[k], highs[k], position(k));
    });
  }
  for_each<kExpanded>([&](int k) { tables[k] = bad ? kPadding : op.table(position(k), bags[k]); });
  for_each<kExpanded>([&](int k) {
    op.tables[position(k)] = tables[k];
    if (op.bag_of) op.bag_of[position(k)] = bags[k];
  });
}

HPS_KERNEL divisors(DivisorsOp op) { for_items(op.bags.count, op); }
