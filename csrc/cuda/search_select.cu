// Cutting each query's matches down to the best k, by a radix selection in one block.
#include "../common/search_ops.h"
#include "block.cuh"

using namespace heterps;

// A number of 12 bytes, which is lower for a better match.
struct Standing {
  u32 high;
  u64 low;

  static HPS_FN Standing of(const Match& match) {
    const u32 bits = bits_of(match.score);
    return {bits >> 31 ? bits : bits ^ 0x7FFFFFFFu, (u64)match.key ^ 1ull << 63};
  }
  // Bytes count from the highest.
  HPS_FN u32 byte(int at) const {
    return (at < 4 ? high >> 8 * (3 - at) : (u32)(low >> 8 * (11 - at))) & 0xFF;
  }
  HPS_FN void set_byte(int at, u32 value) {
    if (at < 4) high |= value << 8 * (3 - at);
    else low |= (u64)value << 8 * (11 - at);
  }
  HPS_FN Standing operator&(const Standing& mask) const {
    return {high & mask.high, low & mask.low};
  }
  HPS_FN bool operator==(const Standing& other) const {
    return (high == other.high) & (low == other.low);
  }
  HPS_FN bool operator<(const Standing& other) const {
    return (high < other.high) | ((high == other.high) & (low < other.low));
  }
};

// Calls body(match, whether it is one) with several loads in flight, and with no branch between.
template <class Body>
HPS_FN void for_matches(const Match* matches, int count, Body body) {
  constexpr int kDepth = 8;
  for (int first = threadIdx.x; first < count; first += kDepth * kBlock) {
    Match some[kDepth];
    for_each<kDepth>([&](int i) {
      const uint4 words = *(const uint4*)(matches + least(first + i * kBlock, count - 1));
      some[i] = {(i64)((u64)words.y << 32 | words.x), float_of(words.z)};
    });
    for_each<kDepth>([&](int i) { body(some[i], first + i * kBlock < count); });
  }
}

// The first bytes of a standing.
struct Prefix {
  Standing bytes = {0, 0}, mask = {0, 0};
};

// As many bytes of the k-th match's standing as set it apart. There are at least k.
HPS_FN Prefix find_last(const Match* matches, int count, int k) {
  static_assert(kBlock == 256, "a thread has each value of a byte");
  __shared__ i32 counts[kBlock], chosen_byte, chosen_count, chosen_before;
  Prefix last;
  for (int at = 0; at < 12; ++at) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for_matches(matches, count, [&](const Match& match, bool is_real) {
      const Standing standing = Standing::of(match);
      i32* alike = &counts[standing.byte(at)];
      if (is_real & ((standing & last.mask) == last.bytes)) atomicAdd(alike, 1);
    });
    __syncthreads();
    const int own = counts[threadIdx.x], before = block_scan(own).before;
    if (before < k && k <= before + own) {
      chosen_byte = threadIdx.x, chosen_count = own, chosen_before = before;
    }
    __syncthreads();
    last.bytes.set_byte(at, chosen_byte), last.mask.set_byte(at, 0xFF), k -= chosen_before;
    if (chosen_count == 1) break;
  }
  return last;
}

HPS_KERNEL keep_best(BestRows op) {
  follow();
  __shared__ Match few[kMostSorted];
  __shared__ i32 kept;
  const i64 query = blockIdx.x;
  if (op.failed[query]) return;
  Match* matches = op.matches + query * op.capacity;
  const int count = op.states[query].count;
  const bool is_full = count >= op.k, sorts = op.k <= kMostSorted;
  if (threadIdx.x == 0) kept = 0;
  const Prefix last = is_full ? find_last(matches, count, op.k) : Prefix();
  __syncthreads();

  for_matches(matches, count, [&](const Match& match, bool is_real) {
    const Standing prefix = Standing::of(match) & last.mask;
    if (!is_real | (last.bytes < prefix)) return;
    const int place = atomicAdd(&kept, 1);
    if (sorts) few[place] = match;
    else op.write_result(query, place, match);
    if (is_full && prefix == last.bytes) op.set_worst(query, match);
  });
  __syncthreads();
  for (int at = threadIdx.x; at < kept; at += kBlock) {
    matches[at] = sorts ? few[at] : op.result(query, at);
    if (!sorts) continue;
    int place = 0;
    for (int other = 0; other < kept; ++other) place += few[other].beats(few[at]);
    op.write_result(query, place, few[at]);
  }
  if (threadIdx.x == 0) op.states[query].count = kept;
}
