// Admitting, expiring and evicting rows.
#include <algorithm>

#include "../common/policy_ops.h"
#include "../common/row.h"
#include "claims.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

void count(const Context& context, const CountOp& op) {
  const TableGroup group = *op.target.group;
  const KeyList& list = op.target.list;
  for_ranges(context, list.size(), list.size(), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      const i32 next = i + kAhead < end ? op.target.rows[i + kAhead] : kPadding;
      if (next >= 0 && group.columns[kUsage]) prefetch(cell<Usage>(group, kUsage, next));
      if (next == kMissing && op.waiting) prefetch_slot(*op.waiting, list, i + kAhead);
      const Found left = op.count(group, i);
      if (left.row >= 0) erase_found(*op.waiting, left, list.tables[i]);
    }
  });
}

template <class Element, class Rule>
void admit(const Context& context, const CountOp& op) {
  const TableGroup group = op.beside_update(*op.target.group);
  const TableGroup waiting = op.beside_update(*op.waiting);
  const KeyList& list = op.target.list;
  claim_rows(context, group, list, [&](i64 i) { return op.admits(group, i); }, [&](i64 i, i32 row) {
    create_row<Element, Rule>(group, list.keys[i], list.tables[i], row, context.dim, 0, 1);
    op.start_use(group, row, i);
  });
  claim_rows(context, waiting, list, [&](i64 i) { return op.totals[i] && !op.admits(group, i); },
             [&](i64 i, i32 row) { op.start_use(waiting, row, i); });
}

void pin(const Context& context, const PinOp& op) { for_items(context, op.list.size(), op); }

void evict_rows(const Policy& policy, const i32* begin, const i32* end) {
  const TableGroup& group = policy.group;
  for (const i32* row = begin; row < end; ++row) {
    erase_found(group, find_key(group, policy.key(*row), policy.table), policy.table);
  }
  group.table_counts[policy.table].evicted += end - begin;
}

// Lists the table's rows that are not pinned, and returns the end of the list.
i32* gather(const TableGroup& group, i32 table, i32* list) {
  const OwnerSummary summary(group, table);
  const Owner* owners = cell<Owner>(group, kOwners, 0);
  constexpr u32 kWords = 64;  // Taken together, so that the list has long runs of rows.
  for (u32 start = 0; start < summary.word_count; start += kWords) {
    const u32 end = least(start + kWords, summary.word_count);
    u32 bits = 0;
    for (u32 word = start; word < end; ++word) bits |= summary.words[word];
    for (; bits; bits &= bits - 1) {
      const int bit = __builtin_ctz(bits);
      for (u32 word = start; word < end; ++word) {
        if (!(summary.words[word] >> bit & 1)) continue;
        const i64 first = (i64)summary.span(word, bit) * kSpanRows;
        const i32* before = list;
        for (i64 row = first; row < least(first + kSpanRows, group.capacity); ++row) {
          if (owners[row] == table + 1) *list++ = (i32)row;
        }
        if (list == before) summary.words[word] ^= 1u << bit;
      }
    }
  }
  return list;
}

void evict_from_table(const Policy& policy, EvictNeeds needs) {
  i32* begin = cell<i32>(policy.group, kCandidates, 0);
  i32* end = gather(policy.group, policy.table, begin);
  if (needs.expires) {
    i32* alive =
        std::partition(begin, end, [&](i32 row) { return policy.expired(policy.usage(row)); });
    evict_rows(policy, begin, alive);
    begin = alive;
  }
  i32* kept = begin + least<i64>(policy.surplus(), end - begin);
  if (kept == begin) return;
  std::nth_element(begin, kept, end,
                   [&](i32 a, i32 b) { return policy.order(a) < policy.order(b); });
  evict_rows(policy, begin, kept);
}

void evict(const Context&, const EvictOp& op) {
  for (int side = 0; side < 2 && op.group(side); ++side) {
    for (i32 table = 0; table < op.tables; ++table) {
      const EvictNeeds needs = op.begin(side, table);
      if (needs.any()) evict_from_table({*op.group(side), table}, needs);
    }
  }
  op.raise_shortage();
}

}  // namespace

std::optional<Operation> find_policy_operation(const Request& request) {
  HPS_OFFER(count)
  HPS_OFFER_BY_RULE(admit)
  HPS_OFFER(pin)
  HPS_OFFER(evict)
  return std::nullopt;
}

}  // namespace heterps::cpu
