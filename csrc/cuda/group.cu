// Groups positions by distinct key: a stable radix sort, then the segments and their pieces.
//
// The host fixes the number of passes from its bound on the distinct keys. The device spreads the
// bits that are really in use over them.
#include "block.cuh"
#include "pieces.cuh"

using namespace heterps;

constexpr int kMaxRadix = 2048;  // Two passes cover 4M distinct keys; 32 KiB of counters a block.
constexpr int kMaxRounds = 16;

struct SortPass {
  const i32* restore;  // The input of pass 0, which drops the negative ones.
  i64 count;
  const i32* distinct_count;
  i64 passes;
  i64 rounds;    // Entries a thread.
  i32* offsets;  // [tile][digit]
  i32* totals;   // [digit]
  i32* kept;     // How many entries pass 0 kept.
  i32* piece_count;
  i64 pass;
  const Entry* in;
  Entry* out;
};

struct Digits {
  int bits, shift, radix;

  HPS_FN explicit Digits(const SortPass& op) {
    bits = ceil_div(32 - __clz(*op.distinct_count), (int)op.passes);
    shift = bits * (int)op.pass;
    radix = 1 << bits;
  }
  HPS_FN int of(const Entry& entry) const { return (entry.id >> shift) & (radix - 1); }
};

// Each warp takes a run of the tile, 32 entries a round. An id below 0 means no entry.
HPS_FN void load_tile(const SortPass& op, Entry (&entries)[kMaxRounds]) {
  const i64 count = op.pass ? *op.kept : op.count;
  const i64 first = ((i64)blockIdx.x * kWarps + block_warp()) * 32 * op.rounds + warp_lane();
#pragma unroll
  for (int r = 0; r < kMaxRounds; ++r) {
    const i64 at = first + 32 * r;
    entries[r] = {kPadding, 0};
    if (r >= op.rounds || at >= count) continue;
    entries[r] = op.pass ? op.in[at] : Entry{op.restore[at], (i32)at};
  }
}

HPS_KERNEL count_digits(SortPass op) {
  __shared__ i32 counts[kMaxRadix];
  Entry entries[kMaxRounds];
  load_tile(op, entries);
  const Digits digits(op);
  for (int d = threadIdx.x; d < digits.radix; d += kBlock) counts[d] = 0;
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kMaxRounds; ++r) {
    if (entries[r].id >= 0) atomicAdd(counts + digits.of(entries[r]), 1);
  }
  __syncthreads();
  for (int d = threadIdx.x; d < digits.radix; d += kBlock) {
    op.offsets[(i64)blockIdx.x * digits.radix + d] = counts[d];
  }
}

// For each digit, turns the tiles' counts into offsets. A block takes 8 digits, one memory sector,
// and cuts the tiles into 32 slices.
HPS_KERNEL scan_digits(SortPass op, i64 tiles) {
  __shared__ i32 sums[32][8];
  const int radix = Digits(op).radix;
  if (blockIdx.x * 8 >= radix) return;
  const int column = threadIdx.x % 8, slice = threadIdx.x / 8, digit = blockIdx.x * 8 + column;
  const i64 begin = tiles * slice / 32, end = digit < radix ? tiles * (slice + 1) / 32 : 0;
  i32* offsets = op.offsets + digit;
  i32 sum = 0;
#pragma unroll 8
  for (i64 tile = begin; tile < end; ++tile) sum += offsets[tile * radix];
  sums[slice][column] = sum;
  __syncthreads();
  i32 before = 0;
  for (int s = 0; s < slice; ++s) before += sums[s][column];
  if (slice == 31 && digit < radix) op.totals[digit] = before + sum;
  for (i64 tile = begin; tile < end; ++tile) {
    const i32 count = offsets[tile * radix];
    offsets[tile * radix] = before;
    before += count;
  }
}

// The lanes that hold an entry with this lane's digit.
HPS_FN u32 peers_of(bool present, int digit, int bits) {
  u32 peers = __ballot_sync(kWholeWarp, present);
  for (int bit = 0; bit < bits; ++bit) {
    const bool set = (digit >> bit) & 1;
    const u32 lanes = __ballot_sync(kWholeWarp, set);
    peers &= set ? lanes : ~lanes;
  }
  return peers;
}

HPS_KERNEL scatter_digits(SortPass op) {
  __shared__ u16 warp_counts[kWarps][kMaxRadix];
  __shared__ i32 bases[kMaxRadix];
  Entry entries[kMaxRounds];
  load_tile(op, entries);
  const Digits digits(op);
  u16* counts = warp_counts[block_warp()];
  for (int d = warp_lane(); d < digits.radix; d += 32) counts[d] = 0;

  const int share = ceil_div(digits.radix, kBlock);
  const int low = threadIdx.x * share, high = least(low + share, digits.radix);
  i32 own = 0;
  for (int d = low; d < high; ++d) own += op.totals[d];
  Scan<i32> scan = block_scan(own);
  for (int d = low; d < high; ++d) {
    bases[d] = scan.before + op.offsets[(i64)blockIdx.x * digits.radix + d];
    scan.before += op.totals[d];
  }
  if (op.pass == 0 && grid_thread() == 0) {
    *op.kept = scan.total;
    *op.piece_count = 0;
  }

  i32 ranks[kMaxRounds] = {};
#pragma unroll
  for (int r = 0; r < kMaxRounds; ++r) {
    if (r >= op.rounds) break;
    const bool present = entries[r].id >= 0;
    const int digit = digits.of(entries[r]);
    const u32 peers = peers_of(present, digit, digits.bits);
    const int earlier = __popc(peers & lanes_below(warp_lane()));
    ranks[r] = counts[digit] + earlier;
    __syncwarp();  // All peers read the counter before one of them raises it,
    if (present && earlier == 0) counts[digit] += __popc(peers);
    __syncwarp();  // and the next round reads it afterwards.
  }
  __syncthreads();
  for (int d = threadIdx.x; d < digits.radix; d += kBlock) {
    u16 before = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const u16 count = warp_counts[warp][d];
      warp_counts[warp][d] = before;
      before += count;
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kMaxRounds; ++r) {
    const int digit = digits.of(entries[r]);
    if (entries[r].id >= 0) op.out[bases[digit] + counts[digit] + ranks[r]] = entries[r];
  }
}

HPS_KERNEL find_segments(GroupOp op, const Entry* sorted, const i32* kept) {
  const i32 count = *kept;
  if (grid_thread() == 0) op.segments.starts[*op.distinct_count] = count;
  for_items(count, [&](i64 at) {
    const Entry entry = sorted[at];
    if (at == 0 || sorted[at - 1].id != entry.id) op.segments.starts[entry.id] = (i32)at;
    op.write((i32)at, entry.position);
  });
}

HPS_KERNEL cut_pieces(const i32* starts, const i32* distinct_count, Pieces pieces) {
  const i32 distinct = *distinct_count;
  for_items_by_warp(distinct, [&](i64 id) {
    const i32 length = id < distinct ? starts[id + 1] - starts[id] : 0;
    const i32 count = length > kPiece ? ceil_div(length, kPiece) : 0;
    const Scan<i32> scan = warp_scan(count);
    const i32 base = warp_lane() == 0 && scan.total ? atomicAdd(pieces.count, scan.total) : 0;
    const i32 own_first = __shfl_sync(kWholeWarp, base, 0) + scan.before;
    for_chosen_lanes(count > 0, [&](int lane) {
      const i32 first = __shfl_sync(kWholeWarp, own_first, lane);
      const i32 end = first + __shfl_sync(kWholeWarp, count, lane);
      for (i32 p = first + warp_lane(); p < end; p += 32) {
        pieces.items[p] = {(i32)id - warp_lane() + lane, first, 0};
      }
    });
  });
}
