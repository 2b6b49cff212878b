// Expiring and evicting rows. Most steps have nothing to do here, so it is two launches in all.
//
// A table that needs either takes a few passes. The first expires rows, gathers the others in a
// list of candidates, and counts them by age or by use. Further passes narrow down the victims'
// Order by one digit each, and the last evicts them. Blocks take tiles of this work by ticket, in
// order. A tile waits only for earlier tickets, which running blocks hold, so the grid need not be
// resident at once.
#include "../common/policy_ops.h"
#include "claims.cuh"
#include "policy_gather.cuh"
#include "wait.cuh"

using namespace heterps;

constexpr int kDigitBits = 11, kRadix = 1 << kDigitBits;
// A multiprocessor takes about 5 us over the largest chunk's scattered loads, so when candidates
// are few, they are spread over more blocks. Larger chunks unroll to code that slows short passes.
constexpr i64 kLeastChunk = 256, kListChunk = 1024;
constexpr int kEach = kListChunk / kBlock;
// A ticket costs several trips to memory. A tile is every nth chunk, and a block gets about one.
constexpr i64 kMostTiles = 384;
constexpr u32 kMostPasses = 2 + 2 * ((64 + kDigitBits - 1) / kDigitBits);
constexpr int kMostTies = kBlock;  // One block ranks this many in less time than a pass takes.

// A selection's last pass has one of the stages from kEvict on.
enum Stage : i32 { kCollect, kNarrow, kEvict, kEvictAndRank, kDone };

// The search for one table's victims. heterps/backend/policy_ops.py allocates these.
struct Selection {
  i32 first, count;  // Its candidates. One that has expired is kPadding.
  i32 first_tile, tiles;
  u32 arrivals, pass;
  Stage stage;
  i32 expires;
  // The victims are the rows whose Order, less its `open` lowest bits, is below the prefix, and
  // `need` of those where it is equal, the ties.
  Order prefix;
  i64 need;
  i32 open, ties;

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
  HPS_FN i32 chunk_rows() const { return (i32)least<i64>(ceil_div<u32>(count, tiles), kListChunk); }
};
static_assert(sizeof(Selection) == 64, "");

struct EvictProgress {
  u32 next_ticket, tiles;
  u32 ending_tiles;  // Those that have begun their last pass.
};

// All but the first are by side and table.
struct EvictScratch {
  EvictProgress* progress;
  Selection* selections;
  u32* histograms;  // [kRadix]. All 0 between passes.
  i32* ties;        // [kMostTies]
  u64* passes;      // The latest that may begin, or kMostPasses once that is the last.
};

HPS_KERNEL plan_eviction(EvictOp op, EvictScratch scratch) {
  follow();
  i64 rows = 0, work = 0;  // Each side has half of the bits of `rows`.
  i32 tiles = 0;
  for (i32 at = threadIdx.x; at - (i32)threadIdx.x < 2 * op.tables; at += kBlock) {
    const int side = at >= op.tables, table = at - side * (i32)op.tables;
    const EvictNeeds needs = table < op.tables ? op.begin(side, table) : EvictNeeds{};
    Selection own = {};
    i64 own_rows = 0, own_work = 0;
    if (needs.any()) {
      const Policy policy(*op.group(side), table);
      own_rows = policy.rows(), own.expires = needs.expires, own.open = policy.order_bits();
      own_work = max(own_rows, (i64)OwnerSummary(policy.group, table).word_count);
    }
    const Scan<i64> row_scan = block_scan(own_rows << 32 * side);
    own.first = (i32)((rows + row_scan.before) >> 32 * side);
    rows += row_scan.total, work += block_scan(own_work).total;
    const u32 chunk = (u32)least(max(ceil_div(work, kMostTiles), kLeastChunk), kListChunk);
    own.tiles = (i32)least<i64>(ceil_div((u32)own_work, chunk), kMostTiles);
    const Scan<i32> tile_scan = block_scan(own.tiles);
    own.first_tile = tiles + tile_scan.before;
    tiles += tile_scan.total;
    if (table < op.tables) scratch.selections[at] = own, scratch.passes[at] = 0;
  }
  if (threadIdx.x) return;
  *scratch.progress = {0, (u32)tiles, 0};
  op.raise_shortage();  // After the scans' barriers, so that the step has been counted.
}

// What thread 0 gives, once the whole block is here.
template <class Body>
HPS_FN u32 from_leader(Body body) {
  __shared__ u32 result;
  __syncthreads();
  if (threadIdx.x == 0) result = body();
  __syncthreads();
  return result;
}

// Victims are few among the candidates, so they are packed before warps erase them. It lives in
// shared memory.
struct Victims {
  i32 rows[kListChunk + kMostTies], count;

  HPS_FN void add(i32 row) { rows[atomicAdd(&count, 1)] = row; }
  HPS_FN void erase(const Policy& policy) {
    const TableGroup& group = policy.group;
    const i32 total = from_leader([&] { return atomicExch(&count, 0); });
    for (i32 at = threadIdx.x; at - (i32)threadIdx.x < total; at += kBlock) {
      Found found;
      if (at < total) found = find_key(group, policy.key(rows[at]), policy.table);
      release_rows(group, found, policy.table);
    }
    if (threadIdx.x == 0 && total) atomic_add(&group.table_counts[policy.table].evicted, total);
    __syncthreads();
  }
};

// The first pass counts rows by this digit, which decides their whole count or age unless it is
// the one that all larger ones share. A table that evicts often has young victims.
struct FirstDigit {
  const Policy& policy;

  HPS_FN int of(Usage usage) const {
    if (policy.by_count) return least(usage.count & kMostCount, kRadix - 1);
    return kRadix - 1 - (int)least<i64>(policy.age(usage), kRadix - 1);
  }
  HPS_FN bool is_shared(int digit) const { return digit == (policy.by_count ? kRadix - 1 : 0); }
  HPS_FN u64 prefix(int digit) const {
    return policy.by_count ? digit : policy.oldest() - (kRadix - 1 - digit);
  }
  HPS_FN int open() const { return 64 + (policy.by_count ? policy.step_bits : 0); }
};

// One block's part in one pass. The whole block calls each method.
struct PassTile {
  const Policy& policy;
  Selection& selection;
  const Selection was;  // As the pass began.
  const i32 tile;
  Victims& victims;

  HPS_FN i32* candidates() const { return cell<i32>(policy.group, kCandidates, was.first); }

  // Whether it is the pass's last tile to get here. If so, it sees all that the others wrote.
  HPS_FN bool arrives_last() const {
    return from_leader([&] {
      fence();
      return increment_acquiring(&selection.arrivals, was.tiles - 1) == (u32)was.tiles - 1;
    });
  }

  HPS_FN void gather(u32* counts) const {
    for_owned_rows(policy.group, policy.table, tile, was.tiles, [&](const BitList& owned, i32 all) {
      for (i32 start = 0; start < all; start += kListChunk) {
        const i32 count = least<i32>(all - start, kListChunk);
        const i32 taken = threadIdx.x == 0 ? atomicAdd(&selection.count, count) : 0;
        auto place = [](int k) { return k * kBlock + (i32)threadIdx.x; };
        i32 rows[kEach];
        Usage usages[kEach];
        for_each<kEach>([&](int k) {
          if (place(k) < count) usages[k] = policy.usage(rows[k] = owned.item(start + place(k), 1));
        });
        i32* list = candidates() + from_leader([&] { return taken; });
        for_each<kEach>([&](int k) {
          if (place(k) >= count) return;
          const bool expired = was.expires && policy.expired(usages[k]);
          list[place(k)] = expired ? kPadding : rows[k];
          if (expired) victims.add(rows[k]);
          else atomicAdd(counts + FirstDigit{policy}.of(usages[k]), 1u);
        });
        if (was.expires) victims.erase(policy);
      }
    });
  }

  HPS_FN bool has_chunk(i64 chunk) const { return chunk * was.chunk_rows() < was.count; }

  // Calls body(row, order) for the chunk's candidates. Scattered loads bound a pass, so they
  // overlap, and an order's minor is right only where the selection needs it.
  template <class Body>
  HPS_FN void for_candidates(i64 chunk, Body body) const {
    const i64 start = chunk * was.chunk_rows();
    const i32 count = (i32)least<i64>(was.count - start, was.chunk_rows());
    const i32* list = candidates() + start;
    i32 rows[kEach];
    Usage usages[kEach] = {};
    i64 keys[kEach] = {};
    for_each<kEach>([&](int k) {
      rows[k] = k * kBlock + (i32)threadIdx.x < count ? list[k * kBlock + threadIdx.x] : kPadding;
    });
    for_each<kEach>([&](int k) {
      if (rows[k] >= 0) usages[k] = policy.usage(rows[k]);
    });
    for_each<kEach>([&](int k) {
      if (rows[k] >= 0 && was.needs_minor(policy.order(usages[k], 0).major)) {
        keys[k] = policy.key(rows[k]);
      }
    });
    for_each<kEach>([&](int k) {
      if (rows[k] >= 0) body(rows[k], policy.order(usages[k], keys[k]));
    });
  }

  HPS_FN void count_digits(u32* counts) const {
    for (i64 chunk = tile; has_chunk(chunk); chunk += was.tiles) {
      for_candidates(chunk, [&](i32, Order order) {
        const Order decided = was.decided(order);
        if (decided < was.prefix || was.prefix < decided) return;
        atomicAdd(counts + was.digit(order), 1u);
      });
    }
  }

  // Adds the tile to the pass's histogram. The last to do so sets up the next pass.
  HPS_FN void narrow(u32* histogram, u64* passes) const {
    __shared__ u32 counts[kRadix];
    for (int d = threadIdx.x; d < kRadix; d += kBlock) counts[d] = 0;
    __syncthreads();
    if (was.stage == kCollect) gather(counts);
    else count_digits(counts);
    __syncthreads();
    for (int d = threadIdx.x; d < kRadix; d += kBlock) {
      if (counts[d]) atomicAdd(histogram + d, counts[d]);
    }
    if (!arrives_last()) return;
    constexpr int kShare = kRadix / kBlock;
    const int first = kShare * threadIdx.x;
    const i64 need = was.stage == kCollect ? policy.surplus() : was.need;
    u32 share[kShare], own = 0;
    for_each<kShare>([&](int k) { own += share[k] = __ldcg(histogram + first + k); });
    for_each<kShare>([&](int k) { histogram[first + k] = 0; });
    __shared__ Stage next;
    Scan<u32> scan = block_scan(own);
    if (!need || scan.total <= need) {  // Pinned rows may leave too few candidates.
      if (threadIdx.x == 0) next = need ? kEvict : kDone;
    } else {
      for_each<kShare>([&](int k) {
        if (need > scan.before && need <= scan.before + share[k]) {
          next = choose_digit(first + k, need, scan.before, share[k]);
        }
        scan.before += share[k];
      });
    }
    __syncthreads();
    if (threadIdx.x) return;
    selection.stage = next, selection.pass = was.pass + 1;
    fence();
    *(volatile u64*)passes = next >= kEvict ? kMostPasses : was.pass + 1;
  }

  // One thread adds to the prefix the digit within which the victims end. Returns the next stage.
  HPS_FN Stage choose_digit(int digit, i64 need, u32 below, u32 ties) const {
    if (was.stage == kCollect) {
      const FirstDigit first = {policy};
      if (first.is_shared(digit)) return selection.need = need, kNarrow;
      selection.prefix.major = first.prefix(digit), selection.open = first.open();
    } else {
      const bool in_major = was.open > 64;
      (in_major ? selection.prefix.major : selection.prefix.minor) =
          (in_major ? was.prefix.major : was.prefix.minor) << was.digit_bits() | digit;
      selection.open = was.open - was.digit_bits();
    }
    selection.need = need - below;
    return need - below == ties ? kEvict : ties <= kMostTies ? kEvictAndRank : kNarrow;
  }

  HPS_FN void rank_ties(const i32* ties) const {
    __shared__ Order orders[kMostTies];
    const i32 count = __ldcg(&selection.ties), row = __ldcg(ties + threadIdx.x);
    const Order own = (i32)threadIdx.x < count ? policy.order(row) : Order{};
    orders[threadIdx.x] = own;
    __syncthreads();
    if ((i32)threadIdx.x >= count) return;
    i32 rank = 0;
    for (i32 other = 0; other < count; ++other) rank += orders[other] < own;
    if (rank < was.need) victims.add(row);
  }

  HPS_FN void evict(i32* ties) const {
    const bool ranks = was.stage == kEvictAndRank;
    for (i64 chunk = tile; has_chunk(chunk); chunk += was.tiles) {
      if (chunk != tile) victims.erase(policy);
      for_candidates(chunk, [&](i32 row, Order order) {
        const Order decided = was.decided(order);
        if (was.prefix < decided) return;
        if (!ranks || decided < was.prefix) victims.add(row);
        else ties[atomicAdd(&selection.ties, 1)] = row;
      });
    }
    if (ranks && arrives_last()) rank_ties(ties);
    victims.erase(policy);
  }
};

HPS_KERNEL_FITTING(3) evict(EvictOp op, EvictScratch scratch) {
  follow();
  EvictProgress& progress = *scratch.progress;
  const u32 tiles = progress.tiles;
  const i32 tables = (i32)op.tables;
  if (!tiles) return;
  __shared__ i32 first_tiles[2 * kMostPolicyTables];
  __shared__ TableGroup groups[2];  // Each fence would drop them from the cache.
  __shared__ Victims victims;
  u32 ticket = threadIdx.x == 0 ? atomicAdd(&progress.next_ticket, 1u) : 0;
  if (const int side = block_warp() - 1; side >= 0 && side < 2 && op.group(side)) {
    static_assert(sizeof(TableGroup) <= 32 * 8, "a warp copies it");
    if (warp_lane() < (int)sizeof(TableGroup) / 8) {
      ((u64*)(groups + side))[warp_lane()] = ((const u64*)op.group(side))[warp_lane()];
    }
  }
  for (i32 at = kBlock - 1 - threadIdx.x; at < 2 * tables; at += kBlock) {
    first_tiles[at] = scratch.selections[at].first_tile;
  }
  if (threadIdx.x == 0) victims.count = 0;
  auto next_ticket = [&] {
    const u32 next = atomicAdd(&progress.next_ticket, 1u);
    return *(volatile u32*)&progress.ending_tiles == tiles ? ~0u : next;
  };
  for (ticket = from_leader([&] { return ticket; }); ticket / tiles < kMostPasses;
       ticket = from_leader(next_ticket)) {
    const u32 pass = ticket / tiles;
    const i32 tile = ticket % tiles;
    i32 at = 0;
    for (i32 high = 2 * tables; high - at > 1;) {
      const i32 middle = (at + high) / 2;
      (first_tiles[middle] <= tile ? at : high) = middle;
    }
    const Policy policy(groups[at >= tables], at % tables);
    if (pass) from_leader([&] { return await_at_least(scratch.passes + at, pass), fence(), 0; });
    Selection& selection = scratch.selections[at];
    const PassTile work = {policy, selection, selection, tile - first_tiles[at], victims};
    if (work.was.pass != pass) continue;
    if (work.was.stage < kEvict) {
      work.narrow(scratch.histograms + at * kRadix, scratch.passes + at);
      continue;
    }
    if (threadIdx.x == 0) atomicAdd(&progress.ending_tiles, 1u);
    if (work.was.stage != kDone) work.evict(scratch.ties + at * kMostTies);
  }
}
