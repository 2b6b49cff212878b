// Finding a batch's offsets, tables, unique keys and segments.
#include <numeric>
#include <utility>
#include <vector>

#include "../common/batch_ops.h"
#include "../common/hash.h"
#include "probes.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

// An item of a scan takes a nanosecond, which is about an eighth of what kGrain supposes.
int threads_for_scan(const Context& context, i64 items) {
  return threads_for(context, items / 8);
}

void offsets(const Context& context, const OffsetsOp& op) {
  const int threads = threads_for_scan(context, op.bags);
  std::vector<i64> before(threads + 1);
  for_shares(context, threads, op.bags, [&](i64 part, i64 begin, i64 end) {
    const OffsetsOp own = op;
    i64 total = 0;
#pragma GCC unroll 4
    for (i64 bag = begin; bag < end; ++bag) own.offsets[bag + 1] = (i32)(total += own.length(bag));
    before[part + 1] = total;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  op.offsets[0] = 0;
  bool bad = before[threads] != op.keys;
  if (!bad && threads > 1) {
    for_shares(context, threads, op.bags, [&](i64 part, i64 begin, i64 end) {
      for (i64 bag = begin; bag < end; ++bag) op.offsets[bag + 1] += (i32)before[part];
    });
  }
  for (i64 bags = op.batch; op.ends && bags && bags <= op.bags; bags += op.batch) {
    bad |= op.misplaced(bags - 1, op.offsets[bags]);
  }
  if (bad) {
    std::fill_n(op.offsets, op.bags + 1, 0);
    raise_fault(op.fault, kBadLengths);
  }
  op.offsets[op.bags + 1] = bad;
}

// ExpandOp::write for all the positions of some bags of one feature.
void expand_bags(const ExpandOp op, i32 table, i32 first_bag, i32 end_bag) {
  const i64 begin = op.bags.begin(first_bag), end = op.bags.begin(end_bag);
  std::fill(op.tables + begin, op.tables + end, table);
  if (table >= 0 && op.group->tables[table].has_padding) {
    const i64 padding = op.group->tables[table].padding_key;
    for (i64 at = begin; at < end; ++at) op.tables[at] = op.keys[at] == padding ? kPadding : table;
  }
  if (!op.bag_of) return;
  constexpr i64 kShortBag = 8;  // One store, whatever its length: later bags overwrite the excess.
  for (i64 bag = first_bag, from = begin, to; bag < end_bag; ++bag, from = to) {
    to = op.bags.begin(bag + 1);
    if (to - from <= kShortBag && from + kShortBag <= end) {
      for (i64 k = 0; k < kShortBag; ++k) op.bag_of[from + k] = bag;
    } else {
      std::fill(op.bag_of + from, op.bag_of + to, bag);
    }
  }
}

void expand(const Context& context, const ExpandOp& op) {
  if (op.bags.bad()) return for_items(context, op.count, [&](i64 at) { op.write(at, 0); });
  const i64 work = op.count / 4;  // A position takes only a few stores.
  for_ranges(context, op.bags.count, work, [&](i64 bag, i64 end) {
    while (bag < end) {
      const i64 feature = op.bags.feature(bag), stop = least(end, (feature + 1) * op.bags.batch);
      expand_bags(op, op.features[feature].table, bag, stop);
      bag = stop;
    }
  });
}

void divisors(const Context& context, const DivisorsOp& op) {
  for_items(context, op.bags.count, op);
}

// Dealing doubles the work and moves it between caches, so it takes this many threads to gain.
constexpr int kFewestDealers = 3;

int dealers_for(const Context& context, i64 items) {
  const int threads = least<i64>(threads_for(context, items), items / kGrain);
  return threads < kFewestDealers ? 1 : threads;
}

// Items in buckets, each in the items' order, so that a thread can own a bucket.
template <class Item>
struct Dealt {
  std::unique_ptr<Item[]> items;
  std::vector<i32> starts;  // [buckets + 1]
};

// Writes where each item went in `places`. One whose bucket is negative is left out, and has that.
template <class BucketOf, class ItemAt>
auto deal(const Context& context, int threads, i64 count, i64 buckets, i32* places,
          BucketOf bucket_of, ItemAt item_at) {
  using Item = decltype(item_at(0));
  constexpr i64 kItemsAhead = 2 * kLineBytes / sizeof(Item);
  Dealt<Item> dealt = {scratch<Item>(count + kItemsAhead), std::vector<i32>(buckets + 1)};
  const i64 stride = buckets + kLineBytes / sizeof(i32);  // No line has two threads' cursors.
  std::vector<i32> cursors(threads * stride);
  for_shares(context, threads, count, [&](i64 part, i64 begin, i64 end) {
    i32* mine = &cursors[part * stride];
    for (i64 i = begin; i < end; ++i) {
      if (const i32 bucket = places[i] = bucket_of(i); bucket >= 0) ++mine[bucket];
    }
  });
  i32 total = 0;
  for (i64 bucket = 0; bucket < buckets; dealt.starts[++bucket] = total) {
    for (int part = 0; part < threads; ++part) {
      total += std::exchange(cursors[part * stride + bucket], total);
    }
  }
  for_shares(context, threads, count, [&](i64 part, i64 begin, i64 end) {
    i32* mine = &cursors[part * stride];
    for (i64 i = begin; i < end; ++i) {
      if (places[i] < 0) continue;
      Item* to = &dealt.items[places[i] = mine[places[i]]++];
      __builtin_prefetch(to + kItemsAhead, 1);  // Another core has the line, from the last deal.
      *to = item_at(i);
    }
  });
  return dealt;
}

constexpr i64 kSlotsPerKey = 2;  // More would save fewer probes than they cost in cache misses.

struct TableKey {
  i64 key;
  i32 table;
  i32 position;

  u64 hash() const { return key_hash(key, table); }
};

// Sets firsts[i] to the position of the first of some keys that equals key i, or else to its
// negative table.
template <class KeyAt>
void find_firsts(i64 count, KeyAt key_at, i32* slots, i32* firsts) {
  const i64 size = kSlotsPerKey * count;
  memset(slots, -1, size * sizeof *slots);
  auto home = [&](i64 i) -> i64 {
    const TableKey own = key_at(i);
    return own.table < 0 ? firsts[i] = own.table : (i64)high_product(own.hash(), size);
  };
  probe_in_blocks(slots, size, 0, count, home, [&](i64 i, i32& slot) {
    slot = chosen(slot < 0, i, slot);  // A new key takes an empty slot, and finds itself there.
    const TableKey own = key_at(i), occupant = key_at(slot);
    firsts[i] = occupant.position;
    return (own.key != occupant.key) | (own.table != occupant.table);
  });
}

// Numbers the keys, given each position's first_at(position), which may be a negative table.
template <class FirstAt>
void number_keys(const Context& context, int threads, const DedupOp& op, FirstAt first_at) {
  // For 64 positions: which are first occurrences, and how many such come before. Any thread can
  // then tell a key's number from memory that is small enough for its cache.
  struct Word {
    u64 firsts;
    i64 before;
  };
  const i64 count = ceil_div<i64>(op.count, 64);
  const auto words = scratch<Word>(count);
  for_shares(context, threads, count, [&](i64, i64 begin, i64 end) {
    for (i64 w = begin; w < end; ++w) {
      u64 firsts = 0;
      for (i64 at = 64 * w, stop = least(at + 64, op.count); at < stop; ++at) {
        firsts |= (u64)((op.inverse[at] = first_at(at)) == at) << (at & 63);
      }
      words[w] = {firsts, __builtin_popcountll(firsts)};
    }
  });
  i64 unique = 0;
  for (i64 w = 0; w < count; ++w) unique += std::exchange(words[w].before, unique);
  *op.unique_count = (i32)unique;
  for_shares(context, threads, count, [&](i64, i64 begin, i64 end) {
    for (i64 w = begin; w < end; ++w) {
      i32 id = (i32)words[w].before;
      for (u64 left = words[w].firsts; left; left &= left - 1) {
        op.keep(id++, (i32)(64 * w + __builtin_ctzll(left)));
      }
    }
    const i64 low = 64 * begin, high = least(64 * end, op.count);
    for (i64 at = low; at < high; ++at) {
      if (op.inverse[at] < 0) continue;
      const u32 first = op.inverse[at];
      const Word word = words[first / 64];
      op.inverse[at] = word.before + __builtin_popcountll(word.firsts & ~(~0ull << first % 64));
    }
  });
}

void dedup_alone(const DedupOp op, i32* slots) {
  auto key_at = [&](i64 at) { return TableKey{op.keys[at], op.table(at), (i32)at}; };
  find_firsts(op.count, key_at, slots, op.inverse);
  i32 unique = 0;
  for (i64 at = 0; at < op.count; ++at) {
    const i32 first = op.inverse[at];
    if (first < 0) continue;
    op.keep(op.inverse[at] = unique, at);  // Unless the key is new, the next one overwrites it.
    op.inverse[at] = op.inverse[first];
    unique += first == at;
  }
  *op.unique_count = unique;
}

template <class Op>
Op with_exact_count(Op op) {
  if (op.exact) op.count = *op.exact;
  return op;
}

void dedup(const Context& context, const DedupOp& given) {
  const DedupOp op = with_exact_count(given);
  const int threads = dealers_for(context, op.count);
  const auto slots = scratch<i32>(kSlotsPerKey * op.count);
  if (threads == 1) return dedup_alone(op, slots.get());
  const i64 buckets = parts_for(threads);
  auto bucket_of = [=](i64 at) {
    const u16 hash = key_hash(op.keys[at], op.table(at));  // Its high bits will pick the slot.
    return op.table(at) < 0 ? op.table(at) : (i32)(hash * buckets >> 16);
  };
  auto key_at = [=](i64 at) { return TableKey{op.keys[at], op.table(at), (i32)at}; };
  const auto dealt = deal(context, threads, op.count, buckets, op.inverse, bucket_of, key_at);
  constexpr i64 kLineInts = kLineBytes / sizeof(i32);
  const auto firsts = scratch<i32>(op.count + kLineInts);
  for_parts(context, threads, buckets, [&](i64 bucket) {
    const i64 begin = dealt.starts[bucket], count = dealt.starts[bucket + 1] - begin;
    const TableKey* keys = &dealt.items[begin];
    // Slots on the stack are still in this core's cache from its last bucket. A thread's stack may
    // have only 128 KiB.
    constexpr i64 kSmallBucket = 8192;
    i32 own_slots[kSlotsPerKey * kSmallBucket];
    i32* set = count <= kSmallBucket ? own_slots : &slots[kSlotsPerKey * begin];
    find_firsts(count, [=](i64 i) { return keys[i]; }, set, &firsts[begin]);
  });
  number_keys(context, threads, op, [&](i64 at) {
    const i32 place = op.inverse[at];
    if (place < 0) return place;
    prefetch(&firsts[place + kLineInts]);
    return firsts[place];
  });
}

struct Occurrence {
  i32 id, position;
};

// A counting sort of the items [begin, end), whose keys are [low, high) or negative. It returns
// where their segments end.
template <class OccurrenceAt>
i32 sort_occurrences(const SegmentOp op, i32 low, i32 high, i32 begin, i32 end, OccurrenceAt item) {
  i32* starts = op.segments.starts;
  std::fill(starts + low, starts + high, 0);
  for (i32 i = begin; i < end; ++i) {
    if (item(i).id >= 0) ++starts[item(i).id];
  }
  i32 total = begin;
  for (i32 id = low; id < high; ++id) starts[id] = total += starts[id];
  for (i32 i = end - 1; i >= begin; --i) {
    if (item(i).id >= 0) op.write(--starts[item(i).id], item(i).position);
  }
  return total;
}

void segment(const Context& context, const SegmentOp& given) {
  const SegmentOp op = with_exact_count(given);
  const int threads = dealers_for(context, op.count);
  const i32 unique = *op.unique_count;
  i32& total = op.segments.starts[unique];
  auto occurrence_at = [inverse = op.inverse](i64 at) { return Occurrence{inverse[at], (i32)at}; };
  if (threads == 1) {
    total = sort_occurrences(op, 0, unique, 0, op.count, occurrence_at);
    return;
  }
  int shift = 0;  // A bucket is a range of 2^shift keys.
  while (unique >> shift >= parts_for(threads)) ++shift;
  const i64 buckets = (unique >> shift) + 1;
  auto bucket_of = [=](i64 at) { return op.inverse[at] >> shift; };
  const auto places = scratch<i32>(op.count);
  const auto dealt =
      deal(context, threads, op.count, buckets, places.get(), bucket_of, occurrence_at);
  for_parts(context, threads, buckets, [&](i64 bucket) {
    sort_occurrences(op, bucket << shift, least<i64>((bucket + 1) << shift, unique),
                     dealt.starts[bucket], dealt.starts[bucket + 1],
                     [items = dealt.items.get()](i32 i) { return items[i]; });
  });
  total = dealt.starts[buckets];
}

}  // namespace

std::optional<Operation> find_batch_operation(const Request& request) {
  HPS_OFFER(offsets)
  HPS_OFFER(expand)
  HPS_OFFER(divisors)
  HPS_OFFER(dedup)
  HPS_OFFER(segment)
  return std::nullopt;
}

}  // namespace heterps::cpu
