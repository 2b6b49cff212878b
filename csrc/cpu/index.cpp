// Operations on a table group's index, and those that create rows or assign to them.
#include "../common/row.h"
#include "claims.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

void find(const Context& context, const Located& given) {
  for_ranges(context, given.list.size(), given.list.size(), [&](i64 begin, i64 end) {
    const Located op = given;
    const Slot *slots = op.group->slots, *last = slots + op.group->slot_count - 1;
    // Home slots are kept from their prefetch, so a mispredicted probe has no hash to wait for.
    constexpr i64 kRing = 32;  // The power of two above kAhead.
    const Slot* homes[kRing];
    auto start = [&, count = op.group->slot_count](i64 i) {
      if (i >= end || op.list.tables[i] < 0) return;
      const Slot* home = slots + home_slot(count, op.list.keys[i], op.list.tables[i]);
      prefetch(homes[(u64)i % kRing] = home);
      prefetch(home + 1);
    };
    auto row_of = [&](i64 key, i32 table, const Slot* slot) {
      for (; slot->key != key || slot->tag != table + 1; slot = slot == last ? slots : slot + 1) {
        if (slot->tag == kEmpty) return kMissing;
      }
      return slot->row;
    };
    for (i64 i = begin; i < begin + kRing - 1; ++i) start(i);
    for (i64 i = begin; i < end; ++i) {
      start(i + kRing - 1);
      const i32 table = op.list.tables[i];
      op.rows[i] = table < 0 ? table : row_of(op.list.keys[i], table, homes[(u64)i % kRing]);
    }
  });
}

// These two run on one thread: they write shared words for each item.
void erase(const Context&, const EraseOp& op) {
  for (i64 i = 0, end = op.list.size(); i < end; ++i) {
    if (i + kAhead < end) prefetch_slot(*op.group, op.list, i + kAhead);
    erase_found(*op.group, op.find(i), op.list.tables[i], op.recorded);
  }
}

void list(const Context&, const ListOp& given) {
  const ListOp op = given;
  Slot* slots = op.group->slots;
  i64 count = 0;
  for (i64 i = op.begin; i < op.end; ++i) {
    if (op.wants(slots[i])) op.take(slots[i], count++);
  }
  *op.cursor = count;
}

void rehash(const Context& context, const RehashOp& op) {
  for_items(context, op.from_count, op);
}

void probes(const Context& context, const ProbesOp& op) { for_items(context, op.runs, op); }

void claim(const Context& context, const Located& op) {
  const TableGroup group = *op.group;
  claim_rows(context, group, op.list, [&](i64 i) { return op.wants_row(group, i); },
             [&](i64 i, i32 row) { op.rows[i] = row; });
}

template <class Element, class Rule>
void insert(const Context& context, const Located& op) {
  const TableGroup group = *op.group;
  claim_rows(context, group, op.list, [&](i64 i) { return op.wants_row(group, i); },
             [&](i64 i, i32 row) {
               op.rows[i] = row;
               create_row<Element, Rule>(group, op.list.keys[i], op.list.tables[i], row,
                                         context.dim, 0, 1);
             });
}

template <class Element, class Rule>
void assign(const Context& context, const AssignOp& op) {
  const TableGroup group = *op.target.group;
  if (*group.fault.word) return;
  for_items(context, op.target.list.size(), [&](i64 i) {
    if (op.target.rows[i] < 0) return;
    const float* values = op.values + (i64)op.sources[i] * context.dim;
    assign_row<Element, Rule>(group, op.target.list.tables[i], op.target.rows[i], values,
                              context.dim, 0, 1);
  });
}

}  // namespace

std::optional<Operation> find_index_operation(const Request& request) {
  HPS_OFFER(find)
  HPS_OFFER(erase)
  HPS_OFFER(list)
  HPS_OFFER(rehash)
  HPS_OFFER(probes)
  HPS_OFFER(claim)
  HPS_OFFER_BY_RULE(insert)
  HPS_OFFER_BY_RULE(assign)
  return std::nullopt;
}

}  // namespace heterps::cpu
