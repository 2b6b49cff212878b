// Finds each tile's runs, and which runs have the same key.
#include "tile.cuh"
#include "wait.cuh"

using namespace heterps;

// A tile waits for its longest probe, so a set that is cheap to clear has more room.
HPS_FN u32 set_slots(const Runs& runs) {
  const u32 positions = runs.positions();
  return max(2 * positions, 8 * least(positions, 1u << 16)) + 2;
}

HPS_KERNEL clear_runs(Runs runs, Pieces pieces) {
  follow();
  for_items(ceil_div(set_slots(runs), 4u), [&](i64 i) { ((uint4*)runs.set)[i] = {}; });
  for_items(runs.tiles() + runs.tiles() / kBlock + 1, [&](i64 i) { runs.sums[i] = 0; });
  for_items(2, [&](i64 i) { runs.counters[i] = pieces.counts[i] = 0; });
}

HPS_FN Head head_of(const Tile& tile, u32 number, u32 run) {
  const u32 place = low_of(tile.runs[run]), length = high_of(tile.runs[run]) + 1;
  return {{tile.keys[place], tile.tables[place], paired(number, place)}, {1ull << 32 | length, 0}};
}

// Finds each run's head, and adds the run to it. A slot of the set holds a head's number plus one,
// and above that some bits of its hash, so no key is reserved and no thread waits for another. A
// thread's runs probe in step, so that their loads overlap.
HPS_FN void join_heads(const Runs& runs, const Tile& tile, u32 number, u32 count) {
  const u32 slots = set_slots(runs), number_mask = kWholeWarp >> __clz(runs.tiles() * kTile);
  auto run = [&](int k) { return k * kBlock + threadIdx.x; };
  u32 at[kPerThread] = {}, marks[kPerThread] = {};
  i32 heads[kPerThread] = {};
  bool pending[kPerThread], any = false;
  for_each<kPerThread>([&](int k) {
    any |= pending[k] = run(k) < count;
    if (!pending[k]) return;
    const Head::Name own = head_of(tile, number, run(k)).name;
    const u64 hash = key_hash(own.key, own.table);
    at[k] = (u32)(hash >> 32), marks[k] = (u32)hash & ~number_mask;
    heads[k] = paired(number, run(k));
  });
  while (any) {
    u32 seen[kPerThread];
    uint4 names[kPerThread] = {};
    for_each<kPerThread>([&](int k) {
      u32* slot = runs.set + ((u64)at[k] * slots >> 32);
      seen[k] = pending[k] ? atomicCAS(slot, 0u, marks[k] | (heads[k] + 1)) : 0;
    });
    auto alike = [&](int k) { return seen[k] && (seen[k] & ~number_mask) == marks[k]; };
    auto head = [&](int k) { return (i32)(seen[k] & number_mask) - 1; };
    for_each<kPerThread>([&](int k) {
      // Its address comes from the swap, so this load from L2 cannot be ahead of that.
      if (alike(k)) names[k] = __ldcg((const uint4*)&runs.heads[head(k)].name);
    });
    any = false;
    for_each<kPerThread>([&](int k) {
      pending[k] = seen[k];
      if (alike(k)) {
        const auto own = head_of(tile, number, run(k)).name, other = recast<Head::Name>(names[k]);
        pending[k] = other.key != own.key || other.table != own.table;
        if (!pending[k]) heads[k] = other.first < own.first ? ~head(k) : head(k);
        if (!pending[k] && heads[k] >= 0) atomicMin(&runs.heads[head(k)].name.first, own.first);
      }
      any |= pending[k];
      at[k] = at[k] * (u32)kGolden + 1;  // It visits every value, and makes no clusters.
    });
  }
  u64 before[kPerThread];
  for_each<kPerThread>([&](int k) {
    before[k] = 0;
    if (run(k) >= count || heads[k] == paired(number, run(k))) return;
    u64* totals = &runs.heads[heads[k] < 0 ? ~heads[k] : heads[k]].segment.totals;
    before[k] = atomicAdd(totals, head_of(tile, number, run(k)).segment.totals);
  });
  for_each<kPerThread>([&](int k) {
    if (run(k) >= count) return;
    const u32 arrival = paired((u32)(before[k] >> 32), high_of(tile.runs[run(k)]));
    runs.runs[paired(number, run(k))] = {{heads[k], arrival}};
  });
}

HPS_FN void hash_tile(const DedupOp& op, const Runs& runs, u32 number) {
  __shared__ Tile tile;
  const u32 positions = runs.positions();
  auto position = [&](int k) { return paired(number, Tile::place(k)); };
  // What is read or written once streams past the cache, which the set and the heads need.
  auto table_at = [&](u32 at) { return op.tables ? __ldcs(op.tables + at) : 0; };
  i64 keys[kPerThread];
  i32 tables[kPerThread];
  u32 leaders[kPerThread], run_of[kPerThread] = {};
  for_each<kPerThread>([&](int k) {
    keys[k] = position(k) < positions ? __ldcs(op.keys + position(k)) : 0;
    tables[k] = position(k) < positions ? table_at(position(k)) : kPadding;
  });
  bool any = false;
  for_each<kPerThread>([&](int k) { any |= tables[k] >= 0; });
  u32 count = 0;
  if (__syncthreads_or(any)) {
    for_each<kPerThread>([&](int k) {
      tile.keys[Tile::place(k)] = keys[k], tile.tables[Tile::place(k)] = tables[k];
    });
    find_leaders(tile, keys, tables, leaders);
    count = make_runs(tile, leaders, run_of);
    for (u32 half = threadIdx.x; half < 2 * count; half += kBlock) {
      const Head head = head_of(tile, number, half / 2);
      ((uint4*)(runs.heads + paired(number, 0)))[half] =
          half % 2 ? recast<uint4>(head.segment) : recast<uint4>(head.name);
    }
    __syncthreads();
    if (threadIdx.x < count) fence();  // The heads must be whole before the set names them.
  }
  if (threadIdx.x == 0) runs.tile_runs[number] = count;
  for_each<kPerThread>([&](int k) {
    const i32 own = tables[k] < 0 ? tables[k] : run_of[k];
    if (position(k) < positions) __stcs(runs.run_of + position(k), own);
  });
  join_heads(runs, tile, number, count);
}

// The kernel is bound by its requests to L2, and gains nothing by more blocks.
constexpr int kHashBlocks = 5;

HPS_KERNEL_FITTING(kHashBlocks) hash_keys(DedupOp op, Runs runs) {
  follow();
  for_tiles(runs, [&](u32 tile) { hash_tile(op, runs, tile); });
}
