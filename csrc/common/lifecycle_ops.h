// Arguments of the operations that admit, expire and evict rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that Python passes it as a row of words.
//
// Keys that are not yet admitted are counted in a second store, `waiting`, whose rows have no
// vector. It has the same tables, and so the same policies.
#pragma once

#include "store_ops.h"

namespace heterps {

constexpr i32 kMostCount = 0x7FFFFFFF;

HPS_FN i32 counted(i32 count, i64 more) { return (i32)least<i64>(count + more, kMostCount); }

// Notes a use in the step that is being applied.
HPS_FN void use_row(const Store& store, i32 table, i32 row, i32 count) {
  *cell<Usage>(store, kUsage, row) = {(u32)store.table_counts[table].steps + 1, count};
}

// `count` credits each distinct key with a step's occurrences. `admit` then gives the keys that
// need one a row, or a place among the waiting.
struct CountOp {
  Located target;
  const Store* waiting;  // Absent if all keys are admitted at once.
  Tally tally;
  Factor factor;
  i32* totals;  // For `admit`: the count of a key that needs a new place, else 0.

  // Returns where the key has been waiting, if that is over.
  HPS_FN Found count(const Store& store, i64 i) const {
    const i32 table = target.list.tables[i], row = target.rows[i];
    if (waiting) totals[i] = 0;
    if (factor.blocks(store) || store.tables[table].frozen) return {};
    if (row >= 0 && store.columns[kUsage]) add_use(store, table, row, i);
    if (row != kMissing || !waiting) return {};

    const Found found = find_key(*waiting, target.list.keys[i], table);
    const i32 before = found.row < 0 ? 0 : cell<Usage>(*waiting, kUsage, found.row)->count;
    const i32 total = counted(before, tally.occurrences(i));
    if (found.row < 0 || total >= store.tables[table].admit_after) return totals[i] = total, found;
    add_use(*waiting, table, found.row, i);
    return {};
  }
  HPS_FN void add_use(const Store& store, i32 table, i32 row, i64 i) const {
    const i32 count = counted(cell<Usage>(store, kUsage, row)->count, tally.occurrences(i));
    use_row(store, table, row, count);
    mark_changed(store, row);
  }
  // Admission may run while the step's update does, and a fault must not stop that halfway.
  HPS_FN Store beside_update(Store store) const {
    store.fault.word = store.fault.mirror = &target.store->counts->shortage;
    return store;
  }
  HPS_FN bool admits(const Store& store, i64 i) const {
    return totals[i] && totals[i] >= store.tables[target.list.tables[i]].admit_after;
  }
  HPS_FN void start_use(const Store& store, i32 row, i64 i) const {
    if (row >= 0 && store.columns[kUsage]) use_row(store, target.list.tables[i], row, totals[i]);
  }
};

// Hides the keys' rows from sweeps, or shows them again.
struct PinOp {
  const Store* store;
  KeyList list;
  i64 pinned;

  HPS_FN void operator()(i64 i) const {
    const i32 table = list.tables[i], row = find_key(*store, list.keys[i], table).row;
    if (row >= 0) *cell<Owner>(*store, kOwners, row) = (Owner)(pinned ? 0 : table + 1);
  }
};

// Rows are evicted in ascending order of this. No two keys tie, since `mix` is one to one.
struct Order {
  u64 major, minor;

  HPS_FN bool operator<(const Order& other) const {
    return major != other.major ? major < other.major : minor < other.minor;
  }
};

// A sweep reads all of a table's rows, so it removes many: an eviction frees this share of
// max_rows, and expiry is checked this many times in ttl_steps.
constexpr i64 kEvictedShare = 16;
constexpr i64 kExpiryChecks = 8;

// One table's policies, as they stand after its latest step.
struct Policy {
  const Store& store;
  i32 table;
  i64 steps, max_rows;
  i32 ttl_steps, by_count, step_bits = 0;

  HPS_FN Policy(const Store& its, i32 number)
      : store(its), table(number), steps(its.table_counts[number].steps),
        max_rows(its.tables[number].max_rows), ttl_steps(its.tables[number].ttl_steps),
        by_count(its.tables[number].by_count) {
    while (oldest() >> step_bits) ++step_bits;
  }

  HPS_FN i64 rows() const { return store.table_counts[table].rows; }
  HPS_FN i64 surplus() const {
    return rows() > max_rows ? rows() - max_rows + max_rows / kEvictedShare : 0;
  }
  HPS_FN i64 oldest() const { return least<i64>(steps, 0xFFFFFFFF); }
  HPS_FN i64 age(Usage usage) const { return least<i64>((u32)steps - usage.step, oldest()); }
  HPS_FN bool expired(Usage usage) const { return age(usage) > ttl_steps; }

  HPS_FN Usage usage(i32 row) const { return *cell<Usage>(store, kUsage, row); }
  HPS_FN i64 key(i32 row) const { return *cell<i64>(store, kKeys, row); }
  HPS_FN int order_bits() const { return 64 + step_bits + (by_count ? 31 : 0); }
  HPS_FN Order order(Usage usage, i64 key) const {
    const u64 count = by_count ? (u64)(usage.count & kMostCount) << step_bits : 0;
    return {count | (u64)(oldest() - age(usage)), mix((u64)key)};
  }
  HPS_FN Order order(i32 row) const { return order(usage(row), key(row)); }
};

// A store with policies has at most this many tables, so that an Owner can name each.
constexpr i32 kMostSweptTables = 255;

// What a sweep has to do for one table.
struct Duty {
  bool expires, evicts;

  HPS_FN bool any() const { return expires || evicts; }
};

// Settles a store and its waiting keys, and then expires and evicts from both.
struct SweepOp {
  SettleOp settle;
  const Store* waiting;
  i64 tables;
  i64 stepping;  // Otherwise no step is counted, and expiry does not wait for its turn.

  HPS_FN const Store* store(int side) const { return side ? waiting : settle.store; }

  HPS_FN void raise_shortage() const {
    i64& shortage = settle.store->counts->shortage;
    if (shortage) raise_fault(settle.store->fault, shortage);
    shortage = 0;
  }

  HPS_FN Duty begin(int side, i32 table) const {
    const Store* its = store(side);
    if (!its) return {};
    if (table == 0) report_counts(*its);
    if (!settle.covers(*its, table)) return {};
    its->table_counts[table].steps += stepping;
    const Policy policy(*its, table);
    const i64 period = stepping ? policy.ttl_steps / kExpiryChecks : 0;
    const bool due = policy.ttl_steps && policy.steps > policy.ttl_steps &&
                     (!period || policy.steps % period == 0);
    return {due && policy.rows() > 0, policy.surplus() > 0};
  }
};

}  // namespace heterps
