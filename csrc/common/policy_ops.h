// Arguments of the operations that admit, expire and evict rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// Keys that are not yet admitted are counted in a second table group, `waiting`, whose rows have no
// vector. It has the same tables, and so the same policies.
#pragma once

#include "push_ops.h"

namespace heterps {

constexpr i32 kMostCount = 0x7FFFFFFF;

HPS_FN i32 counted(i32 count, i64 more) { return (i32)least<i64>(count + more, kMostCount); }

// Notes a use in the step that is being applied.
HPS_FN void use_row(const TableGroup& group, i32 table, i32 row, i32 count) {
  *cell<Usage>(group, kUsage, row) = {(u32)group.table_counts[table].steps + 1, count};
}

// `count` adds a step's occurrences to each unique key's count. `admit` then gives the keys that
// need one a row, or a place among the waiting.
struct CountOp {
  Located target;
  const TableGroup* waiting;  // Absent if all keys are admitted at once.
  KeyCounts key_counts;
  Factor factor;
  i32* totals;  // For `admit`: the count of a key that needs a new place, else 0.

  // Returns where the key has been waiting, if that is over.
  HPS_FN Found count(const TableGroup& group, i64 i) const {
    const i32 table = target.list.tables[i], row = target.rows[i];
    if (waiting) totals[i] = 0;
    if (factor.blocks(group) || group.tables[table].frozen) return {};
    if (row >= 0 && group.columns[kUsage]) add_use(group, table, row, i);
    if (row != kMissing || !waiting) return {};

    const Found found = find_key(*waiting, target.list.keys[i], table);
    const i32 before = found.row < 0 ? 0 : cell<Usage>(*waiting, kUsage, found.row)->count;
    const i32 total = counted(before, key_counts.occurrences(i));
    if (found.row < 0 || total >= group.tables[table].admit_after) return totals[i] = total, found;
    add_use(*waiting, table, found.row, i);
    return {};
  }
  HPS_FN void add_use(const TableGroup& group, i32 table, i32 row, i64 i) const {
    const i32 count = counted(cell<Usage>(group, kUsage, row)->count, key_counts.occurrences(i));
    const bool changed = cell<Marks>(group, kMarks, row)->changed;
    use_row(group, table, row, count);
    if (!changed) mark_changed(group, row);  // To write it again would cost memory an access.
  }
  // Admission may run while the step's update does, and a fault must not stop that halfway.
  HPS_FN TableGroup beside_update(TableGroup group) const {
    group.fault.word = group.fault.mirror = &target.group->counts->shortage;
    return group;
  }
  HPS_FN bool admits(const TableGroup& group, i64 i) const {
    return totals[i] && totals[i] >= group.tables[target.list.tables[i]].admit_after;
  }
  HPS_FN void start_use(const TableGroup& group, i32 row, i64 i) const {
    if (row >= 0 && group.columns[kUsage]) use_row(group, target.list.tables[i], row, totals[i]);
  }
};

// Pins the keys' rows, which hides them from expiry and eviction, or unpins them.
struct PinOp {
  const TableGroup* group;
  KeyList list;
  i64 pinned;

  HPS_FN void operator()(i64 i) const {
    const i32 table = list.tables[i], row = find_key(*group, list.keys[i], table).row;
    if (row < 0) return;
    if (pinned) *cell<Owner>(*group, kOwners, row) = 0;
    else set_owner(*group, row, table);
  }
};

// Rows are evicted in ascending order of this. No two keys tie, since `mix` is one to one.
struct Order {
  u64 major, minor;

  HPS_FN bool operator<(const Order& other) const {
    return major != other.major ? major < other.major : minor < other.minor;
  }
};

// Finding victims reads all of a table's rows, so many are removed at a time: an eviction frees
// this share of max_rows, and expiry is checked this many times in ttl_steps.
constexpr i64 kEvictedShare = 16;
constexpr i64 kExpiryChecks = 8;

// One table's policies, as they stand after its latest step.
struct Policy {
  const TableGroup& group;
  i32 table;
  i64 steps, max_rows;
  i32 ttl_steps, by_count, step_bits = 0;

  HPS_FN Policy(const TableGroup& given, i32 number)
      : group(given), table(number), steps(given.table_counts[number].steps),
        max_rows(given.tables[number].max_rows), ttl_steps(given.tables[number].ttl_steps),
        by_count(given.tables[number].by_count) {
    while (oldest() >> step_bits) ++step_bits;
  }

  HPS_FN i64 rows() const { return group.table_counts[table].rows; }
  HPS_FN i64 surplus() const {
    return rows() > max_rows ? rows() - max_rows + max_rows / kEvictedShare : 0;
  }
  HPS_FN i64 oldest() const { return least<i64>(steps, 0xFFFFFFFF); }
  HPS_FN i64 age(Usage usage) const { return least<i64>((u32)steps - usage.step, oldest()); }
  HPS_FN bool expired(Usage usage) const { return age(usage) > ttl_steps; }

  HPS_FN Usage usage(i32 row) const { return *cell<Usage>(group, kUsage, row); }
  HPS_FN i64 key(i32 row) const { return *cell<i64>(group, kKeys, row); }
  HPS_FN int order_bits() const { return 64 + step_bits + (by_count ? 31 : 0); }
  HPS_FN Order order(Usage usage, i64 key) const {
    const u64 count = by_count ? (u64)(usage.count & kMostCount) << step_bits : 0;
    return {count | (u64)(oldest() - age(usage)), mix((u64)key)};
  }
  HPS_FN Order order(i32 row) const { return order(usage(row), key(row)); }
};

// A group with policies has at most this many tables, so that an Owner can name each.
constexpr i32 kMostPolicyTables = 255;

// What `evict` has to do for one table.
struct EvictNeeds {
  bool expires, evicts;

  HPS_FN bool any() const { return expires || evicts; }
};

// Publishes the counts of a group and of its waiting keys, and then expires and evicts from both.
struct EvictOp {
  PublishCountsOp publish;
  const TableGroup* waiting;
  i64 tables;
  i64 stepping;  // Otherwise no step is counted, and expiry does not wait for its turn.

  HPS_FN const TableGroup* group(int side) const { return side ? waiting : publish.group; }

  HPS_FN void raise_shortage() const {
    i64& shortage = publish.group->counts->shortage;
    if (shortage) raise_fault(publish.group->fault, shortage);
    shortage = 0;
  }

  HPS_FN EvictNeeds begin(int side, i32 table) const {
    const TableGroup* target = group(side);
    if (!target) return {};
    if (table == 0) report_counts(*target);
    if (!publish.covers(*target, table)) return {};
    target->table_counts[table].steps += stepping;
    const Policy policy(*target, table);
    const i64 period = stepping ? policy.ttl_steps / kExpiryChecks : 0;
    const bool due = policy.ttl_steps && policy.steps > policy.ttl_steps &&
                     (!period || policy.steps % period == 0);
    return {due && policy.rows() > 0, policy.surplus() > 0};
  }
};

}  // namespace heterps
