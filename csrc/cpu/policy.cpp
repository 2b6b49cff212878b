// Admitting, expiring and evicting rows.
#include <vector>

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

void evict_from_table(const Policy& policy, EvictNeeds needs, i32* begin, i32* end) {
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
    const TableGroup& group = *op.group(side);
    std::vector<EvictNeeds> table_needs;
    std::vector<i32*> begins;  // Each table's candidates. Null for one that needs nothing.
    i32* next = (i32*)group.columns[kCandidates];
    for (i32 table = 0; table < op.tables; ++table) {
      table_needs.push_back(op.begin(side, table));
      begins.push_back(table_needs[table].any() ? next : nullptr);
      if (begins[table]) next += group.table_counts[table].rows;
    }
    if (next == group.columns[kCandidates]) continue;
    std::vector<i32*> ends = begins;
    for (i32 row = 0; row < group.capacity; ++row) {
      const i32 table = *cell<Owner>(group, kOwners, row) - 1;
      if (table >= 0 && ends[table]) *ends[table]++ = row;
    }
    for (i32 table = 0; table < op.tables; ++table) {
      if (!begins[table]) continue;
      evict_from_table({group, table}, table_needs[table], begins[table], ends[table]);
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
