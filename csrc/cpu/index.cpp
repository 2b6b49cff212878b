// Operations on a table group's index, and those that create rows or assign to them.
#include "../common/row.h"
#include "claims.h"
#include "probes.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

void find(const Context& context, const Located& given) {
  for_ranges(context, given.list.size(), given.list.size(), [&](i64 begin, i64 end) {
    const Located op = given;
    const i64 slot_count = op.group->slot_count;
    auto home = [&](i64 i) -> i64 {
      const i32 table = op.list.tables[i];
      return table < 0 ? op.rows[i] = table : home_slot(slot_count, op.list.keys[i], table);
    };
    probe_in_blocks(op.group->slots, slot_count, begin, end, home, [&](i64 i, const Slot slot) {
      const bool found = (slot.key == op.list.keys[i]) & (slot.tag == op.list.tables[i] + 1);
      op.rows[i] = chosen(found, slot.row, kMissing);
      return !found & (slot.tag != kEmpty);
    });
  });
}

// These two run on one thread: they write shared words for each item.
void erase(const Context&, const EraseOp& op) {
  for (i64 i = 0, end = op.list.size(); i < end; ++i) {
    if (i + kAhead < end) prefetch_slot(*op.group, op.list, i + kAhead);
    erase_found(*op.group, op.find(i), op.list.tables[i], op.recorded);
  }
}

// Puts the offsets of the wanted slots in `chosen`, and returns their count. Whether a slot is in
// use cannot be predicted, so there is no branch on that.
i64 choose(const ListOp op, const Slot* slots, i64 begin, i64 end, i32* chosen) {
  i64 count = 0, changed = 0;
  for (i64 i = begin; i < end; count += op.is_of_tables(slots[i++])) chosen[count] = i;
  if (op.listing != kChangedRows) return count;
  for (i64 i = 0; i < count; changed += op.has_changed(slots[chosen[i++]])) {
    chosen[changed] = chosen[i];
  }
  return changed;
}

// In the order of the slots, so that a load fills its index in order too.
void list(const Context& context, const ListOp& op) {
  constexpr i64 kListedSlots = 1 << 20;
  const auto chosen = scratch<i32>(least(kListedSlots, op.end - op.begin));
  i64 total = 0;
  for (i64 first = op.begin; first < op.end; first += kListedSlots) {
    Slot* slots = op.group->slots + first;
    const i64 size = least(kListedSlots, op.end - first);
    const int threads = threads_for(context, size / 8);
    std::vector<i64> starts(threads + 1, total);
    for_shares(context, threads, size, [&](i64 part, i64 begin, i64 end) {
      starts[part + 1] = choose(op, slots, begin, end, chosen.get() + begin);
    });
    for (int part = 0; part < threads; ++part) starts[part + 1] += starts[part];
    for_shares(context, threads, size, [&](i64 part, i64 begin, i64) {
      const ListOp own = op;
      for (i64 at = starts[part], end = starts[part + 1]; at < end; ++at) {
        own.take(slots[chosen[begin++]], at);
      }
    });
    total = starts[threads];
  }
  *op.cursor = total;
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
