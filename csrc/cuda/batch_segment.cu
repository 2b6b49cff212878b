// Fills the unique keys' segments in order of position, from the runs that batch_number.cu has
// left.
#include "runs.cuh"

using namespace heterps;

// For each run of a hot key, adds up the key's runs in earlier tiles. A warp takes one key, and a
// window of tiles at a time: a bit for each tile says which runs are there, and so gives each its
// rank.
HPS_KERNEL order_runs(Runs runs) {
  follow();
  constexpr u32 kWindow = 32 * 32, kNone = ~0u;
  __shared__ u32 all_bits[kWarps][32], all_bits_before[kWarps][32], all_sums[kWarps][kWindow];
  u32 *bits = all_bits[block_warp()], *bits_before = all_bits_before[block_warp()];
  u32* sums = all_sums[block_warp()];
  for (u32 item = grid_thread() / 32; item < runs.counters[1]; item += grid_threads() / 32) {
    const HotKey hot_key = runs.hot_keys[item];
    for (u32 window = hot_key.first_tile, total = 0, next; window != kNone; window = next) {
      next = kNone;
      // Calls body(the run's place in time, its tile in the window, its length).
      auto for_runs = [&](auto body) {
#pragma unroll 4
        for (i32 at = warp_lane(); at < hot_key.runs; at += 32) {
          const u32 run = __ldg(runs.lengths() + hot_key.start + at), tile = high_of(run);
          if (tile >= window + kWindow) next = least(next, tile);
          if (tile - window < kWindow) body(at, tile - window, low_of(run) + 1);
        }
        __syncwarp();
      };
      auto rank = [&](u32 tile) {
        return bits_before[tile / 32] + __popc(bits[tile / 32] & lanes_below(tile % 32));
      };
      bits[warp_lane()] = 0;
      __syncwarp();
      for_runs([&](i32, u32 tile, u32) { atomicOr(bits + tile / 32, 1u << tile % 32); });
      const Scan<u32> present = warp_scan<u32>(__popc(bits[warp_lane()]));
      bits_before[warp_lane()] = present.before;
      __syncwarp();
      for_runs([&](i32, u32 tile, u32 length) { sums[rank(tile)] = length; });
      for (u32 at = warp_lane(); at - warp_lane() < present.total; at += 32) {
        const Scan<u32> scan = warp_scan(at < present.total ? sums[at] : 0);
        sums[at] = total + scan.before;
        total += scan.total;
      }
      __syncwarp();
      for_runs(
          [&](i32 at, u32 tile, u32) { runs.offsets()[hot_key.start + at] = sums[rank(tile)]; });
      if (!__any_sync(kWholeWarp, next != kNone)) break;
      for (int distance = 16; distance; distance /= 2) {
        next = least(next, __shfl_xor_sync(kWholeWarp, next, distance));
      }
    }
  }
}

HPS_FN u32 first_word(const Runs& runs, Run run) {
  const i32 start = run.numbered.start, count = run.numbered.runs;
  return count == 1 ? ~0u : *(count < 0 ? runs.offsets() + start + ~count : runs.lengths() + start);
}

// Where among all segments a run begins.
HPS_FN i32 run_begin(const Runs& runs, Run run, u32 first_word, u32 tile) {
  const i32 start = run.numbered.start, count = run.numbered.runs;
  if (count < 0) return start + first_word;
  auto length_before = [&](u32 other) { return high_of(other) < tile ? low_of(other) + 1 : 0; };
  i32 begin = start + length_before(first_word);
  constexpr int kAtOnce = 7;
  for (i32 at = 1; at < count; at += kAtOnce) {
    u32 others[kAtOnce];
    for_each<kAtOnce>(
        [&](int k) { others[k] = at + k < count ? runs.lengths()[start + at + k] : ~0u; });
    for_each<kAtOnce>([&](int k) { begin += length_before(others[k]); });
  }
  return begin;
}

HPS_KERNEL fill_segments(SegmentOp op, Runs runs) {
  follow();
  __shared__ i32 begins[kTile];
  const u32 positions = runs.positions();
  const bool has_bags = !op.placement.bags.has_one_key_each();
  for_tiles(runs, [&](u32 tile) {
    auto position = [&](int k) { return paired(tile, k * kBlock + threadIdx.x); };
    const u32 count = runs.tile_runs[tile];
    i32 run_of[kPerThread], bags[kPerThread];
    Run own[kPerThread];
    for_each<kPerThread>([&](int k) {
      run_of[k] = position(k) < positions ? runs.run_of[position(k)] : kPadding;
      bags[k] = has_bags && position(k) < positions ? op.placement.bag(position(k)) : position(k);
      own[k] = low_of(position(k)) < count ? runs.runs[position(k)] : Run{{0, 1}};
    });
    i32 first[kPerThread];  // The loads that most runs need are in flight together.
    for_each<kPerThread>([&](int k) { first[k] = first_word(runs, own[k]); });
    for_each<kPerThread>([&](int k) {
      begins[low_of(position(k))] = run_begin(runs, own[k], first[k], tile);
    });
    __syncthreads();
    for_each<kPerThread>([&](int k) {
      if (run_of[k] >= 0) {
        op.write(begins[high_of(run_of[k])] + low_of(run_of[k]), position(k), bags[k]);
      }
    });
  });
}
