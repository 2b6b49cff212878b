// From a batch to a plan: offsets, tables, distinct keys and segments.
#pragma once

#include <numeric>
#include <vector>

#include "../common/hash.h"
#include "../common/plan_ops.h"
#include "parallel.h"

namespace heterps::cpu {

inline void offsets(const Context&, const OffsetsOp& op) {
  i64 end = 0;
  bool bad = false;
  op.offsets[0] = 0;
  for (i64 bag = 0; bag < op.bags; ++bag) {
    end += op.length(bag);
    bad |= op.misplaced(bag, end);
    op.offsets[bag + 1] = (i32)end;
  }
  bad |= end != op.keys;
  if (bad) {
    std::fill_n(op.offsets, op.bags + 1, 0);
    raise_fault(op.fault, kBadLengths);
  }
  op.offsets[op.bags + 1] = bad;
}

inline void expand(const Context& context, const ExpandOp& op) {
  if (op.bags.bad()) return for_items(context, op.count, [&](i64 at) { op.write(at, 0); });
  for_ranges(context, op.bags.count, op.count, [&](i64 begin, i64 end) {
    for (i64 bag = begin; bag < end; ++bag) {
      for (i32 at = op.bags.begin(bag); at < op.bags.begin(bag + 1); ++at) op.write(at, bag);
    }
  });
}

inline void divisors(const Context& context, const DivisorsOp& op) {
  for_items(context, op.bags.count, op);
}

// Items dealt into `parts` buckets, each in the items' order, so that a thread can own a bucket.
class Buckets {
 public:
  template <class Keep, class BucketOf>
  Buckets(int parts, i64 count, Keep keep, BucketOf bucket_of)
      : parts_(parts), starts_(parts * parts + 1), items_(count) {
    std::vector<i32> cursors(parts * (parts + kGap));
    auto sweep = [&](auto visit) {
      for_parts(parts, [&](int part) {
        i32* mine = &cursors[part * (parts + kGap)];
        for (i64 i = count * part / parts, end = count * (part + 1) / parts; i < end; ++i) {
          if (keep(i)) visit(mine[bucket_of(i)]++, i);
        }
      });
    };
    if (parts == 1) {
      i32 kept = 0;
      for (i64 i = 0; i < count; kept += keep(i++)) items_[kept] = (i32)i;
      starts_[1] = kept;
      return;
    }
    sweep([](i32, i64) {});
    for (int cell = 0; cell < parts * parts; ++cell) {
      i32& cursor = cursors[cell % parts * (parts + kGap) + cell / parts];
      starts_[cell + 1] = starts_[cell] + cursor;
      cursor = starts_[cell];
    }
    sweep([&](i32 at, i64 i) { items_[at] = (i32)i; });
  }

  i32 begin(int bucket) const { return starts_[bucket * parts_]; }
  i32 end(int bucket) const { return begin(bucket + 1); }
  i32 operator[](i32 at) const { return items_[at]; }

 private:
  static constexpr int kGap = 16;  // A cache line between two threads' cursors.
  int parts_;
  std::vector<i32> starts_, items_;
};

// Each position's first occurrence, or its negative table.
inline std::vector<i32> first_occurrences(int parts, const DedupOp& op) {
  auto hash = [&](i64 at) { return key_hash(op.keys[at], op.table(at)); };
  std::vector<i32> first(op.count);
  const Buckets buckets(
      parts, op.count, [&](i64 at) { return (first[at] = op.table(at)) >= 0; },
      [&](i64 at) { return ((hash(at) & 0xFFFFFFFFu) * parts) >> 32; });
  constexpr i64 kSlotsPerKey = 4;  // Most keys then land on their first slot.
  std::vector<i32> all_slots(kSlotsPerKey * op.count, -1);
  for_parts(parts, [&](int part) {
    const i32 begin = buckets.begin(part), end = buckets.end(part);
    i32* slots = all_slots.data() + kSlotsPerKey * begin;
    const u64 size = kSlotsPerKey * (end - begin);
    for (i32 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch(slots + high_product(hash(buckets[i + kAhead]), size), 1);
      const i32 at = buckets[i];
      u64 s = high_product(hash(at), size);
      while (slots[s] >= 0 &&
             (op.keys[slots[s]] != op.keys[at] || op.table(slots[s]) != op.table(at))) {
        s = s + 1 == size ? 0 : s + 1;
      }
      if (slots[s] < 0) slots[s] = at;
      first[at] = slots[s];
    }
  });
  return first;
}

inline void dedup(const Context& context, const DedupOp& op) {
  const int parts = threads_for(context, op.count);
  const std::vector<i32> first = first_occurrences(parts, op);
  auto edge = [&](int part) { return (i32)(op.count * part / parts); };
  std::vector<i32> before(parts + 1);
  for_parts(parts, [&](int part) {
    i32 firsts = 0;
    for (i32 at = edge(part), end = edge(part + 1); at < end; ++at) firsts += first[at] == at;
    before[part + 1] = firsts;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  for_parts(parts, [&](int part) {
    i32 id = before[part];
    for (i32 at = edge(part), end = edge(part + 1); at < end; ++at) {
      if (first[at] == at) op.keep(op.restore[at] = id++, at);
    }
  });
  const i32 distinct = *op.distinct_count = before[parts];
  for_items(context, op.count, [&](i64 at) {
    if (first[at] != at) op.restore[at] = first[at] < 0 ? first[at] : op.restore[first[at]];
    if (at >= distinct) op.distinct_tables[at] = kPadding;
  });
}

// A counting sort by distinct key, in which each thread owns a range of the keys.
inline void group(const Context& context, const GroupOp& op) {
  const int parts = threads_for(context, op.count);
  const i32 distinct = *op.distinct_count;
  const i32 share = distinct / parts + 1;
  const Buckets buckets(
      parts, op.count, [&](i64 at) { return op.restore[at] >= 0; },
      [&](i64 at) { return op.restore[at] / share; });
  i32* starts = op.segments.starts;
  starts[distinct] = buckets.end(parts - 1);
  for_parts(parts, [&](int part) {
    const i32 low = std::min(part * share, distinct), high = std::min(low + share, distinct);
    const i32 begin = buckets.begin(part), end = buckets.end(part);
    std::fill(starts + low, starts + high, 0);
    for (i32 i = begin; i < end; ++i) ++starts[op.restore[buckets[i]]];
    for (i32 id = low, total = begin; id < high; ++id) starts[id] = total += starts[id];
    for (i32 i = end - 1; i >= begin; --i) op.write(--starts[op.restore[buckets[i]]], buckets[i]);
  });
}

}  // namespace heterps::cpu
