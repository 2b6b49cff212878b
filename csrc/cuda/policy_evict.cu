// Expiring and evicting rows. Most steps have nothing to do here, so it is two launches in all.
//
// The rows of each table that needs expiry or eviction are gathered in a list of candidates. Passes
// over that list then expire rows, narrow down the victims' Order by one digit at a time, and evict
// them. Blocks take tiles of this work by ticket, in order. A tile waits only for earlier tickets,
// which running blocks hold, so the grid need not be resident at once.
#include "../common/policy_ops.h"
#include "claims.cuh"
#include "wait.cuh"

using namespace heterps;

constexpr int kDigitBits = 11, kRadix = 1 << kDigitBits;
constexpr int kOwnersPerLoad = 16;  // Rows whose owners one load brings.
constexpr int kLoadsInFlight = 4;  // A thread has this many such loads in flight.
constexpr int kGatherChunk = kBlock * kOwnersPerLoad;
// A multiprocessor takes about 10 us over the largest chunk's scattered loads, so when candidates
// are few, they are spread over more blocks.
constexpr i64 kLeastChunk = 256, kListChunk = 2048;
// A ticket costs several trips to memory. A tile is every nth chunk, and a block gets about one.
constexpr i64 kMostTiles = 384;
constexpr u64 kMostPasses = 2 + 2 * ((64 + kDigitBits - 1) / kDigitBits);

enum Stage : i32 { kExpire, kNarrow, kEvict };

// The search for one table's victims. heterps/backend/policy_ops.py allocates these.
struct Selection {
  u64 passes;  // Finished so far. kMostPasses once there is no more to do.
  i32 first, count;  // Its candidates.
  i32 first_tile, tiles;
  u32 arrivals;
  Stage stage;
  // The victims are the rows whose Order, less its `open` lowest bits, is below the prefix, and
  // `need` of those where it is equal.
  Order prefix;
  i64 need;
  i64 open;

  HPS_FN int digit_bits() const { return least<int>(open > 64 ? open - 64 : open, kDigitBits); }
  HPS_FN Order decided(Order order) const {
    if (open >= 64) return {order.major >> (open - 64), 0};
    return {order.major, order.minor >> open};
  }
  HPS_FN bool needs_minor(u64 major) const { return open <= 64 && major == prefix.major; }
  HPS_FN int digit(Order order) const {
    const u64 half = open > 64 ? order.major : order.minor;
    return (int)(half >> (open - digit_bits()) % 64) & ((1 << digit_bits()) - 1);
  }
  HPS_FN i32 chunk_rows() const { return (i32)least(ceil_div<i64>(count, tiles), kListChunk); }
  HPS_FN void start_narrowing(const Policy& policy) {
    stage = kNarrow, prefix = {}, need = policy.surplus(), open = policy.order_bits();
  }
};
static_assert(sizeof(Selection) == 64, "");

struct EvictProgress {
  u64 gathered;
  u32 next_ticket, list_tiles;
  u32 gather_tiles[2];
  u64 finished_tiles;  // Of the selections that have no more to do.
};
static_assert(sizeof(EvictProgress) == 32, "");

struct EvictScratch {
  EvictProgress* progress;
  Selection* selections;  // [side][table]
  u32* histograms;        // [side][table][digit]. All 0 between passes.
};

HPS_KERNEL plan_eviction(EvictOp op, EvictScratch scratch) {
  i64 rows = 0;  // Each side has half of the bits.
  i32 tiles = 0;
  for (i32 at = threadIdx.x; at - (i32)threadIdx.x < 2 * op.tables; at += kBlock) {
    const int side = at >= op.tables, table = at - side * (i32)op.tables;
    const EvictNeeds needs = table < op.tables ? op.begin(side, table) : EvictNeeds{};
    Selection own = {};
    i64 table_rows = 0;
    if (needs.any()) {
      const Policy policy(*op.group(side), table);
      table_rows = policy.rows();
      if (!needs.expires) own.start_narrowing(policy);
    }
    const Scan<i64> row_scan = block_scan(table_rows << 32 * side);
    own.first = (i32)((rows + row_scan.before) >> 32 * side);
    rows += row_scan.total;
    const i64 chunk = least(kLeastChunk + ((rows >> 32) + (u32)rows) / kMostTiles, kListChunk);
    own.tiles = (i32)least(ceil_div(table_rows, chunk), kMostTiles);
    const Scan<i32> tile_scan = block_scan(own.tiles);
    own.first_tile = tiles + tile_scan.before;
    tiles += tile_scan.total;
    if (table < op.tables) scratch.selections[at] = own;
  }
  if (threadIdx.x) return;
  EvictProgress progress = {0, 0, (u32)tiles, {}, 0};
  for (int side = 0; side < 2; ++side) {
    if (!(u32)(rows >> 32 * side)) continue;
    const i64 chunks = ceil_div<i64>(op.group(side)->capacity, kGatherChunk);
    progress.gather_tiles[side] = (u32)least(chunks, kMostTiles);
  }
  *scratch.progress = progress;
  op.raise_shortage();  // After the scans' barriers, so that the step has been counted.
}

// What thread 0 gives. If fenced, all that the block wrote before is ahead of it, and all that the
// block reads after is behind.
template <bool kFenced = true, class Body>
HPS_FN u64 from_leader(Body body) {
  __shared__ u64 result;
  __syncthreads();
  if (threadIdx.x == 0) {
    if (kFenced) __threadfence();
    result = body();
    if (kFenced) __threadfence();
  }
  __syncthreads();
  return result;
}

HPS_FN u64 wait_until(const u64* word, u64 least_value) {
  return from_leader([&] { return await_at_least(word, least_value); });
}

// The owners of the consecutive rows that one load brings. A set of these rows is a mask.
struct OwnerLoad {
  u64 low, high;

  // The load may pass the end of the column, but stays within its page. It is marked as a stream,
  // so that the column does not push the next step's rows out of the cache.
  static HPS_FN OwnerLoad at(const Owner* owners, i64 row) {
    const uint4 loaded = __ldcs((const uint4*)(owners + row));
    return {(u64)loaded.y << 32 | loaded.x, (u64)loaded.w << 32 | loaded.z};
  }
  HPS_FN u32 owner(int k) const { return (u32)((k < 8 ? low : high) >> 8 * (k % 8)) & 0xFF; }
  template <class Test>
  HPS_FN u32 rows_where(Test test) const {
    u32 rows = 0;
#pragma unroll
    for (int k = 0; k < kOwnersPerLoad; ++k) rows |= (u32)test(owner(k)) << k;
    return rows;
  }
};

// A thread's share of the owners. Its k-th load starts at row `first + k * stride`.
struct OwnerShare {
  const Owner* owners;
  const bool* wanted;  // By Owner.
  i64 first, stride, capacity;

  HPS_FN u64 all_loads() const {
    const i64 count = first < capacity ? ceil_div(capacity - first, stride) : 0;
    return count < 64 ? (1ull << count) - 1 : ~0ull;
  }

  // `loads` is a mask. For each wanted table in each of those loads, calls body(table, the load's
  // first row, the table's rows in it). Returns the loads that had any.
  template <class Body>
  HPS_FN u64 visit(u64 loads, Body body) const {
    u64 noted = 0;
    while (loads) {
      int places[kLoadsInFlight];
      OwnerLoad loaded[kLoadsInFlight] = {};
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k, loads &= loads - 1) {
        places[k] = __ffsll(loads) - 1;
        if (loads) loaded[k] = OwnerLoad::at(owners, first + places[k] * stride);
      }
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        u32 rest = loaded[k].rows_where([&](u32 owner) { return wanted[owner]; });
        if (!rest) continue;
        noted |= 1ull << places[k];
        const i64 row = first + places[k] * stride;
        rest &= (1u << least<i64>(capacity - row, kOwnersPerLoad)) - 1;
        while (rest) {
          const u32 one = loaded[k].owner(__ffs(rest) - 1);
          const u32 rows = rest & loaded[k].rows_where([&](u32 owner) { return owner == one; });
          body(one - 1, (i32)row, rows);
          rest ^= rows;
        }
      }
    }
    return noted;
  }
};

// Counts the tile's rows by table, takes that much of each table's list, and fills it in. A thread
// counts 64 loads at a time, and repeats only those that had any.
HPS_FN void gather(const TableGroup& group, Selection* selections, i32 tables, i32 tile,
                   i32 tiles) {
  __shared__ i32 cursors[kMostPolicyTables];
  __shared__ bool wanted[kMostPolicyTables + 1];
  const Owner* owners = (const Owner*)group.columns[kOwners];
  i32* candidates = (i32*)group.columns[kCandidates];
  const i64 capacity = group.capacity, stride = (i64)tiles * kGatherChunk;
  for (i32 at = threadIdx.x; at <= kMostPolicyTables; at += kBlock) {
    wanted[at] = at > 0 && at <= tables && selections[at - 1].tiles;
  }
  for (i64 start = (i64)tile * kGatherChunk; start < capacity; start += 64 * stride) {
    const OwnerShare share = {owners, wanted, start + threadIdx.x * kOwnersPerLoad, stride,
                              capacity};
    for (i32 t = threadIdx.x; t < tables; t += kBlock) cursors[t] = 0;
    __syncthreads();
    const u64 noted = share.visit(share.all_loads(), [&](i32 table, i32, u32 rows) {
      atomicAdd(cursors + table, __popc(rows));
    });
    __syncthreads();
    for (i32 t = threadIdx.x; t < tables; t += kBlock) {
      if (!cursors[t]) continue;
      cursors[t] = selections[t].first + atomicAdd(&selections[t].count, cursors[t]);
    }
    __syncthreads();
    share.visit(noted, [&](i32 table, i32 first, u32 rows) {
      i32* to = candidates + atomicAdd(cursors + table, __popc(rows));
      for (; rows; rows &= rows - 1) *to++ = first + __ffs(rows) - 1;
    });
    __syncthreads();
  }
}

// Calls body(row, usage, order) for the chunk's candidates that have not expired. Scattered loads
// bound a pass, so they overlap, and an order's minor is right only where the selection needs it.
template <class Body>
HPS_FN void for_candidates(const Policy& policy, const Selection& selection, i64 chunk, Body body) {
  constexpr int kEach = kListChunk / kBlock;
  const i64 start = chunk * selection.chunk_rows();
  const i32* candidates = cell<i32>(policy.group, kCandidates, selection.first + start);
  const i32 count = (i32)least<i64>(selection.count - start, selection.chunk_rows());
  i32 rows[kEach];
  Owner alive[kEach];
  Usage usages[kEach] = {};
  i64 keys[kEach] = {};
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    alive[k] = k * kBlock + (i32)threadIdx.x < count;
    rows[k] = alive[k] ? candidates[k * kBlock + threadIdx.x] : kPadding;
  }
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (alive[k]) usages[k] = policy.usage(rows[k]);
    if (alive[k] && policy.ttl_steps) alive[k] = *cell<Owner>(policy.group, kOwners, rows[k]);
  }
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (alive[k] && selection.needs_minor(policy.order(usages[k], 0).major)) {
      keys[k] = policy.key(rows[k]);
    }
  }
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (alive[k]) body(rows[k], usages[k], policy.order(usages[k], keys[k]));
  }
}

// Victims are few among the candidates, so they are packed before warps erase them.
HPS_FN void evict_tile(const Policy& policy, const Selection& selection, i32 tile) {
  __shared__ i32 victims[kListChunk], count;
  const TableGroup& group = policy.group;
  for (i64 chunk = tile; chunk * selection.chunk_rows() < selection.count;
       chunk += selection.tiles) {
    __syncthreads();  // The chunk before may still be reading the count.
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for_candidates(policy, selection, chunk, [&](i32 row, Usage usage, Order order) {
      const bool is_victim = selection.stage == kExpire
                                 ? policy.expired(usage)
                                 : !(selection.prefix < selection.decided(order));
      if (is_victim) victims[atomicAdd(&count, 1)] = row;
    });
    __syncthreads();
    for (i32 at = threadIdx.x; at - warp_lane() < count; at += kBlock) {
      Found found;
      if (at < count) found = find_key(group, policy.key(victims[at]), policy.table);
      release_rows(group, found, policy.table);
    }
    if (threadIdx.x == 0 && count) atomic_add(&group.table_counts[policy.table].evicted, count);
  }
}

HPS_FN void count_digits(const Policy& policy, const Selection& selection, i32 tile,
                         u32* histogram) {
  __shared__ u32 counts[kRadix];
  for (int d = threadIdx.x; d < kRadix; d += kBlock) counts[d] = 0;
  __syncthreads();
  for (i64 chunk = tile; chunk * selection.chunk_rows() < selection.count;
       chunk += selection.tiles) {
    for_candidates(policy, selection, chunk, [&](i32, Usage, Order order) {
      const Order decided = selection.decided(order);
      if (decided < selection.prefix || selection.prefix < decided) return;
      atomicAdd(counts + selection.digit(order), 1u);
    });
  }
  __syncthreads();
  for (int d = threadIdx.x; d < kRadix; d += kBlock) {
    if (counts[d]) atomicAdd(histogram + d, counts[d]);
  }
}

// Adds to the prefix the digit within which the victims end. `was` is a copy of `its`.
HPS_FN void choose_digit(const Selection& was, Selection& selection, u32* histogram) {
  constexpr int kShare = kRadix / kBlock;
  u32 counts[kShare], own = 0;
#pragma unroll
  for (int k = 0; k < kShare; ++k) own += counts[k] = __ldcg(histogram + kShare * threadIdx.x + k);
#pragma unroll
  for (int k = 0; k < kShare; ++k) histogram[kShare * threadIdx.x + k] = 0;
  Scan<u32> scan = block_scan(own);
  if (scan.total <= was.need) {  // Pinned rows may leave too few candidates.
    if (threadIdx.x == 0) selection.stage = kEvict;
    return;
  }
#pragma unroll
  for (int k = 0; k < kShare; scan.before += counts[k++]) {
    if (was.need <= scan.before || was.need > scan.before + counts[k]) continue;
    u64& half = was.open > 64 ? selection.prefix.major : selection.prefix.minor;
    half = half << was.digit_bits() | (kShare * threadIdx.x + k);
    selection.open = was.open - was.digit_bits();
    selection.need = was.need - scan.before;
    if (selection.need == counts[k]) selection.stage = kEvict;
  }
}

// The last tile of a pass to finish sets up the next.
HPS_FN void run_pass(const Policy& policy, EvictProgress& progress, Selection& selection, i32 tile,
                     u64 pass, u32* histogram) {
  const Selection was = selection;
  if (was.stage == kNarrow) {
    count_digits(policy, was, tile, histogram);
  } else {
    evict_tile(policy, was, tile);
  }
  const u32 last = was.tiles - 1;
  if (from_leader([&] { return atomicInc(&selection.arrivals, last); }) != last) return;
  if (was.stage == kNarrow) choose_digit(was, selection, histogram);
  if (was.stage == kExpire && threadIdx.x == 0) selection.start_narrowing(policy);
  from_leader([&] {
    const bool finished = was.stage == kEvict || !selection.need;
    if (finished) atomicAdd(&progress.finished_tiles, (u64)was.tiles);
    return *(volatile u64*)&selection.passes = finished ? kMostPasses : pass + 1;
  });
}

HPS_KERNEL_FITTING(3) evict(EvictOp op, EvictScratch scratch) {
  EvictProgress& progress = *scratch.progress;
  const u32 tiles = progress.list_tiles, firsts = progress.gather_tiles[0];
  const u32 gathers = firsts + progress.gather_tiles[1];
  const i32 tables = (i32)op.tables;
  if (!tiles) return;
  __shared__ i32 first_tiles[2 * kMostPolicyTables];
  for (i32 at = threadIdx.x; at < 2 * tables; at += kBlock) {
    first_tiles[at] = scratch.selections[at].first_tile;
  }
  while (true) {
    const u32 ticket = (u32)from_leader<false>([&] {
      const u32 next = atomicAdd(&progress.next_ticket, 1u);
      return *(volatile u64*)&progress.finished_tiles == tiles ? ~0u : next;
    });
    if (ticket < gathers) {
      const int side = ticket >= firsts;
      gather(*op.group(side), scratch.selections + side * tables, tables, ticket - side * firsts,
             progress.gather_tiles[side]);
      from_leader([&] { return atomicAdd(&progress.gathered, 1ull); });
      continue;
    }
    const u64 pass = (ticket - gathers) / tiles;
    const i32 tile = (ticket - gathers) % tiles;
    if (pass >= kMostPasses) return;
    i32 at = 0;
    for (i32 high = 2 * tables; high - at > 1;) {
      const i32 middle = (at + high) / 2;
      (first_tiles[middle] <= tile ? at : high) = middle;
    }
    const Policy policy(*op.group(at / tables), at % tables);
    Selection& selection = scratch.selections[at];
    if (pass == 0) wait_until(&progress.gathered, gathers);
    if (pass > 0 && wait_until(&selection.passes, pass) == kMostPasses) continue;
    run_pass(policy, progress, selection, tile - first_tiles[at], pass,
             scratch.histograms + at * kRadix);
  }
}
