// Finding one table's rows among those of its group, through its OwnerSummary.
#pragma once

#include "../common/table_group.h"
#include "bit_list.cuh"

namespace heterps {

// A bit for each of the four bytes that equals the owner.
HPS_FN u32 equal_bytes(u32 bytes, u32 owner) {
  const u32 differing = bytes ^ owner * 0x01010101u;
  const u32 zeros = ~(((differing & 0x7F7F7F7Fu) + 0x7F7F7F7Fu) | differing) & 0x80808080u;
  return (zeros >> 7) * 0x01020408u >> 24;
}

// A bit for each of the table's rows in a span. The loads may pass the end of the column, but stay
// within its page.
HPS_FN u32 owned_rows(const TableGroup& group, i32 table, u32 span) {
  const i64 first = (i64)span * kSpanRows;
  if (first >= group.capacity) return 0;
  u32 rows = 0;
  for_each<kSpanRows / 16>([&](int k) {
    const uint4 loaded = __ldcg((const uint4*)cell<Owner>(group, kOwners, first) + k);
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    for_each<4>([&](int j) { rows |= equal_bytes(words[j], table + 1) << (16 * k + 4 * j); });
  });
  return rows & kWholeWarp >> (kSpanRows - least<i64>(group.capacity - first, kSpanRows));
}

// Calls body(rows, count) on the whole block for the tile's share of the table's rows, some at a
// time. They are rows.item(0, 1) to rows.item(count - 1, 1).
template <class Body>
HPS_FN void for_owned_rows(const TableGroup& group, i32 table, u32 tile, u32 tiles, Body body) {
  __shared__ BitList spans, rows;
  const OwnerSummary summary(group, table);
  // Where the threads outnumber the words, each takes a part of one.
  const u32 threads = tiles * kBlock, parts = least(max(threads / summary.word_count, 1u), 32u);
  for (u32 start = 0; start < parts * summary.word_count; start += threads) {
    const u32 unit = start + (block_warp() * tiles + tile) * 32 + warp_lane();
    const u32 word = unit % summary.word_count, part = unit / summary.word_count;
    auto bits_before = [&](u32 part) { return (u32)((1ull << 32 * part / parts) - 1); };
    const u32 bits =
        part < parts ? __ldcg(summary.words + word) & (bits_before(part + 1) ^ bits_before(part))
                     : 0;
    const i32 span_count = spans.fill(bits, word);
    for (i32 at = threadIdx.x; at - (i32)threadIdx.x < span_count; at += kBlock) {
      const u32 span = at < span_count ? spans.item(at, summary.word_count) : 0;
      const u32 owned = at < span_count ? owned_rows(group, table, span) : 0;
      if (at < span_count && !owned) atomicAnd(summary.word_of(span), ~summary.bit_of(span));
      if (!__syncthreads_or(owned)) continue;
      body(rows, rows.fill(owned, span * kSpanRows));
    }
  }
}

}  // namespace heterps
