// Cutting each query's matches down to the best k, by a radix selection in one block.
#include "../common/search_ops.h"
#include "block.cuh"

using namespace heterps;

// A number of 12 bytes, which is lower for a better match. Only its first `bytes` are kept.
struct Standing {
  u32 high;
  u64 low;

  static HPS_FN Standing of(const Match& match, int bytes) {
    const u32 bits = bits_of(match.score), high = bits >> 31 ? bits : bits ^ 0x7FFFFFFFu;
    if (bytes <= 4) return {bytes ? high >> 8 * (4 - bytes) : 0, 0};
    return {high, ((u64)match.key ^ 1ull << 63) >> 8 * (12 - bytes)};
  }
  HPS_FN u32 last_byte(int bytes) const { return (bytes <= 4 ? high : (u32)low) & 0xFF; }
  HPS_FN Standing followed_by(u32 byte, int bytes) const {
    return bytes < 4 ? Standing{high << 8 | byte, 0} : Standing{high, low << 8 | byte};
  }
  HPS_FN bool operator==(const Standing& other) const {
    return high == other.high && low == other.low;
  }
  HPS_FN bool operator<(const Standing& other) const {
    return high != other.high ? high < other.high : low < other.low;
  }
};

// Several loads are in flight at once.
template <class Body>
HPS_FN void for_matches(const Match* matches, int count, Body body) {
  constexpr int kDepth = 8;
  for (int first = threadIdx.x; first < count; first += kDepth * kBlock) {
    Match some[kDepth];
    for_each<kDepth>([&](int i) {
      some[i] = recast<Match>(*(const uint4*)(matches + least(first + i * kBlock, count - 1)));
    });
    for_each<kDepth>([&](int i) {
      if (first + i * kBlock < count) body(some[i]);
    });
  }
}

HPS_KERNEL keep_best(BestRows op) {
  static_assert(kBlock == 256, "a thread has each value of a byte");
  __shared__ i32 counts[kBlock], chosen_byte, chosen_count, chosen_before, kept;
  const i64 query = blockIdx.x;
  if (op.problems[query]) return;
  Match* matches = op.matches + query * op.capacity;
  const int count = op.states[query].count;
  if (threadIdx.x == 0) kept = 0;

  // Finds the first bytes of the k-th match's standing, until no other match has them.
  Standing last = {0, 0};
  int bytes = 0;
  for (int wanted = op.k, tied = count < wanted ? 0 : 2; tied > 1 && bytes < 12; ++bytes) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for_matches(matches, count, [&](const Match& match) {
      if (!(Standing::of(match, bytes) == last)) return;
      atomicAdd(&counts[Standing::of(match, bytes + 1).last_byte(bytes + 1)], 1);
    });
    __syncthreads();
    const int own = counts[threadIdx.x], before = block_scan(own).before;
    if (before < wanted && wanted <= before + own) {
      chosen_byte = threadIdx.x, chosen_count = own, chosen_before = before;
    }
    __syncthreads();
    last = last.followed_by(chosen_byte, bytes), tied = chosen_count, wanted -= chosen_before;
  }
  __syncthreads();

  float* scores = op.scores + query * op.k;
  i64* keys = op.keys + query * op.k;
  for_matches(matches, count, [&](const Match& match) {
    const Standing standing = Standing::of(match, bytes);
    if (last < standing) return;
    const int place = atomicAdd(&kept, 1);
    scores[place] = match.score, keys[place] = match.key;
    if (bytes && standing == last) op.set_worst(query, match);
  });
  __syncthreads();
  for (int at = threadIdx.x; at < kept; at += kBlock) matches[at] = {keys[at], scores[at]};
  if (threadIdx.x == 0) op.states[query].count = kept;
}
