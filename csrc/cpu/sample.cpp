// Drawing keys from a table.
#include "../common/sample_ops.h"
#include "parallel.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

using Thread = OneThread<1>;

// Calls body(bins, item) on each item, which reads about this many slots.
template <class Body>
void for_bin_items(const Context& context, const SampleOp& op, i64 count, i64 slots, Body body) {
  Bins bins(op.population);
  i64 known_weights[kFewUses];
  for (i32 uses = 0; uses < kFewUses; ++uses) known_weights[uses] = bins.work_out_weight(uses);
  bins.known_weights = known_weights;
  // An empty table sets the error word, which threads must not do at once.
  for_ranges(context, count, bins.rows ? count * slots / 4 : 0, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) body(bins, i);
  });
}

void copy_keys(const Context& context, const Population& op) {
  const Slot* slots = op.group->slots;
  report_counts(*op.group);
  if (const i64 copied = op.copy_slots()) {
    for_items(context, op.group->slot_count, [&](i64 i) { op.copy_key(slots[i], copied); });
  }
}

void most_uses(const Context&, const MostUsesOp& op) {
  const CountedRows rows(op.population);
  i32 most = 0;
  for (i64 row = 0; row < rows.count; ++row) most = std::max(most, rows.uses(row));
  *op.most = most;
}

void weigh_attempts(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.batches() * kBatchAttempts, kBinRoom,
                [&](const Bins& bins, i64 i) { op.weigh_attempt<Thread>(bins, i); });
}

void draw_evenly(const Context& context, const SampleOp& op) {
  const i64 batches = op.streams * op.batches();
  for_bin_items(context, op, batches, kBatchAttempts * kBinRoom, [&](const Bins& bins, i64 batch) {
    Draw chosen[kBatchDraws];
    i32 successes = 0;
    const i32 attempts = bins.rows ? kBatchAttempts : 0;
    for (i32 number = 0; number < attempts && successes < kBatchDraws; ++number) {
      const i64 later = op.attempt(bins, batch, number + 4).bin;
      prefetch(bins.slots + bins.first_slot(later), 3 * kBinKeys * sizeof(Slot));
      const Draw tried = op.attempt(bins, batch, number);
      if (op.succeeds<Thread>(bins, batch, number, tried)) chosen[successes++] = tried;
    }
    for (i32 place = 0; place < kBatchDraws; ++place) {
      op.draw_in_batch<Thread>(bins, batch, place, chosen, successes);
    }
  });
}

void weigh_rows(const Context& context, const SampleOp& op) {
  const CountedRows rows(op.population);
  for_bin_items(context, op, rows.count, 1, [&](const Bins& bins, i64 row) {
    op.weigh_row(bins, rows.keys[row], rows.uses(row));
  });
}

void draw_by_weight(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.count, kBinRoom,
                [&](const Bins& bins, i64 i) { op.draw_by_weight<Thread>(bins, i); });
}

void pick_keys(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.count, kBinRoom,
                [&](const Bins& bins, i64 i) { op.pick_key<Thread>(bins, i, op.draws[i]); });
}

}  // namespace

std::optional<Operation> find_sample_operation(const Request& request) {
  HPS_OFFER(copy_keys)
  HPS_OFFER(most_uses)
  HPS_OFFER(weigh_attempts)
  HPS_OFFER(draw_evenly)
  HPS_OFFER(weigh_rows)
  HPS_OFFER(draw_by_weight)
  HPS_OFFER(pick_keys)
  return std::nullopt;
}

}  // namespace heterps::cpu
