// Bringing rows into device slots.
#include "../common/row.h"
#include "../common/tier_ops.h"
#include "parallel.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

i32 next_victim(const AssignSlotsOp& op, const Tiers& tiers) {
  for (i64 in_vain = 0;; ++in_vain) {
    const i64 tick = tiers.counts->hand++;
    const i32 slot = tick % tiers.device.size;
    if (!op.yields(tiers, tick, slot, tiers.states[slot], in_vain)) continue;
    tiers.states[slot] = op.arrived();
    return slot;
  }
}

void assign_slots(const Context& context, const AssignSlotsOp& op) {
  const Tiers tiers = *op.group->tiers;
  const i64 count = op.size();
  i32* places = op.moves.to;  // Free until the misses are assigned.
  for_ranges(context, count, count, [&](i64 begin, i64 end) {
    i64 hits = 0;
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end && op.rows[i + kAhead] >= 0) {
        prefetch(&place_of(*op.group, op.rows[i + kAhead]));
      }
      hits += on_device(places[i] = op.touch(tiers, i));
    }
    if (op.use == kLookup) atomic_add(&tiers.counts->device_hits, hits);
  });

  MoveCounts& moving = *op.move_counts = {0, 0, (i32)tiers.counts->device, (i32)tiers.counts->host};
  for (const bool uninitialized : {true, false}) {
    for (i64 i = 0; i < count; ++i) {
      if (!op.reaches(places[i]) || (places[i] == kUninitialized) != uninitialized) continue;
      op.list_miss(tiers, moving, moving.misses++, i);
    }
    if (uninitialized) moving.uninitialized = moving.misses;
  }
  for (i32 j = op.free_slots(tiers, moving); j < moving.misses; ++j) {
    op.moves.slots[j] = next_victim(op, tiers);
  }
  for_items(context, moving.misses, [&](i64 j) { op.assign(tiers, moving, j, op.moves.slots[j]); });
  op.update_counts(tiers, moving);
}

void swap(const Context& context, const SwapOp& op) {
  const Tiers tiers = *op.tiers;
  const Moves& moves = op.moves;
  auto record = [&](i32 host_slot) { return tiers.records + host_slot * tiers.record_bytes; };
  for_ranges(context, op.size(), op.size(), [&](i64 begin, i64 end) {
    for (i64 j = begin; j < end; ++j) {
      if (j + kAhead < end && moves.from[j + kAhead] != kFree) {
        prefetch(record(moves.from[j + kAhead]), tiers.record_bytes);
      }
      const i32 from = moves.from[j], to = moves.to[j];
      i64 offset = 0;
      for (int c = 0; c < kMovingColumns; ++c) {
        const i64 bytes = tiers.column_bytes[c];
        if (!bytes) continue;
        char* own = cells<char>(*tiers.cache, (Column)c, moves.slots[j], bytes);
        if (from != kFree && to != kFree) {  // Then they are the same host slot.
          std::swap_ranges(own, own + bytes, record(from) + offset);
        } else if (from != kFree) {
          memcpy(own, record(from) + offset, bytes);
        } else if (to != kFree) {
          memcpy(record(to) + offset, own, bytes);
        }
        offset += ceil_div<i64>(bytes, kChunkBytes) * kChunkBytes;
      }
      op.record_row(tiers, j);
    }
  });
}

void pass_marks(const Context& context, const PassMarksOp& op) {
  for_items(context, op.slots, op);
}

template <class Element, class Rule>
void init_rows(const Context& context, const InitRowsOp& op) {
  const TableGroup group = *op.target.group;
  for_items(context, op.size(), [&](i64 j) {
    const i64 i = op.item(j);
    create_row<Element, Rule>(group, op.target.list.keys[i], op.target.list.tables[i],
                              op.target.rows[i], context.dim, 0, 1);
  });
}

}  // namespace

std::optional<Operation> find_tier_operation(const Request& request) {
  HPS_OFFER(assign_slots)
  HPS_OFFER(swap)
  HPS_OFFER_BY_RULE(init_rows)
  HPS_OFFER(pass_marks)
  return std::nullopt;
}

}  // namespace heterps::cpu
