// Numbers unique keys in order of first occurrence, and lays out their segments and pieces.
#include "runs.cuh"
#include "wait.cuh"

using namespace heterps;

// Keys that first occur in some tiles, and all of their occurrences.
struct Firsts {
  u32 keys, occurrences;

  HPS_FN u64 word() const { return (u64)keys << 32 | occurrences; }
  static HPS_FN Firsts of(u64 word) { return {(u32)(word >> 32), (u32)word}; }
};

// Tells the later tiles of this one's firsts, and returns the sum of the earlier ones'. There is a
// sum for each tile, and then for each section of kBlock tiles. Its top bits count the tiles in it.
HPS_FN Firsts earlier_tiles(const Runs& runs, u32 tile, Firsts own) {
  constexpr int kCountShift = 55;
  u64* sections = runs.sums + runs.tiles();
  const u64 told = 1ull << kCountShift | own.word();
  if (threadIdx.x == 0) atomicAdd(runs.sums + tile, told);
  if (threadIdx.x == 0) atomicAdd(sections + tile / kBlock, told);
  auto await = [](const u64* sum, u64 tiles) {
    return await_at_least(sum, tiles << kCountShift) - (tiles << kCountShift);
  };
  u64 sum = threadIdx.x < tile % kBlock ? await(runs.sums + tile - 1 - threadIdx.x, 1) : 0;
  for (u32 section = threadIdx.x; section < tile / kBlock; section += kBlock) {
    sum += await(sections + section, kBlock);
  }
  return Firsts::of(block_scan(sum).total);
}

// A key's entries in the lists of parts, wholes and hot keys.
constexpr int kLists = 3;

HPS_FN u32 entries_in(int list, u64 totals, i64 few) {
  const u32 length = (u32)totals;
  if (list == 0) return length > kPiece ? ceil_div<u32>(length, kPiece) : 0;
  return list == 1 ? length > kShort && length <= kPiece : (i64)(totals >> 32) > few;
}

// The whole warp lists the parts of each lane's segment, from `at` on.
HPS_FN void list_parts(const Pieces& pieces, Piece first, u32 at, u32 parts) {
  auto list = [&](Piece piece, u32 at, i32 index) {
    pieces.parts[at + index] = {piece.id, index, piece.begin + index * kPiece, piece.segment_end};
    pieces.arrivals[at + index] = 0;
  };
  constexpr u32 kAlone = 8;  // A lane lists this many about as fast as the warp takes a turn.
  for (u32 index = 0; index < least(parts, kAlone); ++index) list(first, at, index);
  for_chosen_lanes(parts > kAlone, [&](int lane) {
    auto from_lane = [&](i32 value) { return __shfl_sync(kWholeWarp, value, lane); };
    const Piece piece = {from_lane(first.id), 0, from_lane(first.begin),
                         from_lane(first.segment_end)};
    const i32 lane_at = from_lane(at), lane_parts = from_lane(parts);
    for (i32 index = kAlone + warp_lane(); index < lane_parts; index += 32) {
      list(piece, lane_at, index);
    }
  });
}

// A thread's runs of one tile, and the stages of numbering them. The whole block takes each stage.
struct Numbering {
  const DedupOp& op;
  const Runs& runs;
  const u32 tile, count;
  Run own[kPerThread];
  u64 totals[kPerThread];  // 0 unless the run is its key's first.
  u32 before[kPerThread];  // The occurrences of the warp's earlier firsts.
  Head::Segment segments[kPerThread];

  static HPS_FN u32 run(int k) { return k * kBlock + threadIdx.x; }
  HPS_FN bool warp_has(int k) const { return run(k) - warp_lane() < count; }
  HPS_FN Head* head(int k) const {
    return runs.heads + (own[k].hashed.head ^ own[k].hashed.head >> 31);
  }
  HPS_FN u32 entries(int k, int list) const { return entries_in(list, totals[k], runs.few); }

  HPS_FN void find_firsts() {
    for_each<kPerThread>([&](int k) {
      own[k].hashed.head = -1;
      if (run(k) < count) own[k] = runs.runs[paired(tile, run(k))];
    });
    u32 firsts[kPerThread];
    for_each<kPerThread>([&](int k) {
      firsts[k] = own[k].hashed.head < 0 ? ~0u : head(k)->name.first;
      totals[k] = own[k].hashed.head < 0 ? 0 : head(k)->segment.totals;
    });
    for_each<kPerThread>([&](int k) { totals[k] = high_of(firsts[k]) == tile ? totals[k] : 0; });
  }

  // Leaves in `listed` where the tile's entries go in each list. A lane gets what comes before the
  // 32 runs of its number.
  HPS_FN u64 measure(u32 (&listed)[kLists], const Pieces& pieces, i32* starts) {
    __shared__ u64 warp_firsts[kPerThread * kWarps];
    for_each<kPerThread>([&](int k) {
      Firsts all = {};
      if (warp_has(k)) {
        const Scan<u32> scan = warp_scan((u32)totals[k]);
        before[k] = scan.before;
        all = {(u32)__popc(__ballot_sync(kWholeWarp, totals[k] != 0)), scan.total};
        for_each<kLists>([&](int list) {
          if (entries(k, list)) atomicAdd(listed + list, entries(k, list));
        });
      }
      if (warp_lane() == 0) warp_firsts[run(k) / 32] = all.word();
    });
    __syncthreads();
    const Scan<u64> firsts = warp_scan(warp_firsts[warp_lane()]);
    if (const int list = kBlock - 1 - threadIdx.x; list < kLists && listed[list]) {
      u32* length = list < 2 ? (u32*)pieces.counts + list : runs.counters + 1;
      listed[list] = atomicAdd(length, listed[list]);
    }
    const u64 earlier = earlier_tiles(runs, tile, Firsts::of(firsts.total)).word();
    if (threadIdx.x == 0 && tile == runs.tiles() - 1) {
      const Firsts all = Firsts::of(earlier + firsts.total);
      starts[*op.unique_count = all.keys] = all.occurrences;
    }
    return earlier + firsts.before;
  }

  // Later tiles wait for this.
  HPS_FN void place_firsts(u64 bases) {
    for_each<kPerThread>([&](int k) {
      if (!warp_has(k)) return;
      const Firsts base = Firsts::of(__shfl_sync(kWholeWarp, bases, run(k) / 32));
      const u32 lanes = __ballot_sync(kWholeWarp, totals[k] != 0);
      const u32 id = base.keys + __popc(lanes & lanes_below(warp_lane()));
      segments[k] = {totals[k], (u64)(id + 1) << 32 | (base.occurrences + before[k])};
      if (totals[k] >> 32 > 1) *(volatile u64*)&head(k)->segment.place = segments[k].place;
    });
  }

  HPS_FN void list_firsts(u32 (&listed)[kLists], const Pieces& pieces, i32* starts) const {
    for_each<kPerThread>([&](int k) {
      if (!warp_has(k)) return;
      const i32 id = (i32)(segments[k].place >> 32) - 1, start = (i32)segments[k].place;
      const Piece first = {id, 0, start, start + (i32)totals[k]};
      u32 at[kLists] = {};
      for_each<kLists>([&](int list) {
        if (entries(k, list)) at[list] = atomicAdd(listed + list, entries(k, list));
      });
      list_parts(pieces, first, at[0], entries(k, 0));
      if (!totals[k]) return;
      if (entries(k, 1)) pieces.wholes[at[1]] = first;
      if (entries(k, 2)) runs.hot_keys[at[2]] = {start, (i32)(totals[k] >> 32), tile};
      const Head::Name name = head(k)->name;
      op.unique_keys[id] = name.key;
      op.unique_tables[id] = name.table;
      op.first_positions[id] = name.first;
      starts[id] = start;
    });
  }

  // A key's first run is in an earlier tile than its others.
  HPS_FN void place_runs(i32* ids) {
    for_each<kPerThread>([&](int k) {
      if (run(k) >= count || totals[k]) return;
      segments[k] = recast<Head::Segment>(__ldcg((const uint4*)&head(k)->segment));
    });
    for_each<kPerThread>([&](int k) {
      if (run(k) >= count) return;
      u64 place = segments[k].place;
      if (place >> 32 == 0) place = await_at_least(&head(k)->segment.place, 1ull << 32);
      const i32 start = (i32)place, key_runs = segments[k].totals >> 32;
      const i32 order = high_of(own[k].hashed.arrival), rest = low_of(own[k].hashed.arrival);
      ids[run(k)] = (i32)(place >> 32) - 1;
      if (key_runs > 1) runs.lengths()[start + order] = paired(tile, rest);
      runs.runs[paired(tile, run(k))].numbered = {start, key_runs > runs.few ? ~order : key_runs};
    });
  }

  HPS_FN void write_inverse(const i32* ids) const {
    const u32 positions = runs.positions();
    auto position = [&](int k) { return paired(tile, run(k)); };
    i32 run_of[kPerThread];
    for_each<kPerThread>([&](int k) {
      if (position(k) < positions) run_of[k] = __ldcs(runs.run_of + position(k));
    });
    __syncthreads();
    for_each<kPerThread>([&](int k) {
      if (position(k) >= positions) return;
      __stcs(op.inverse + position(k), run_of[k] < 0 ? run_of[k] : ids[high_of(run_of[k])]);
    });
  }
};

constexpr int kNumberBlocks = 4;  // More would spill.

// Blocks take tiles by ticket, in order. A tile waits only for earlier tickets, which running
// blocks hold, so the grid need not be resident at once.
HPS_KERNEL_FITTING(kNumberBlocks) number_keys(DedupOp op, Runs runs, i32* starts, Pieces pieces) {
  follow();
  __shared__ u32 ticket, listed[kLists];
  __shared__ i32 ids[kTile];  // By run.
  for_tiles(runs, [&](u32) {
    if (threadIdx.x == 0) ticket = atomicAdd(runs.counters, 1u);
    if (threadIdx.x < kLists) listed[threadIdx.x] = 0;
    __syncthreads();
    Numbering tile = {op, runs, ticket, (u32)runs.tile_runs[ticket]};
    tile.find_firsts();
    tile.place_firsts(tile.measure(listed, pieces, starts));
    tile.list_firsts(listed, pieces, starts);
    tile.place_runs(ids);
    if (op.inverse) tile.write_inverse(ids);
  });
}
