// Drawing keys from a table.
#include "../common/sample_ops.h"
#include "parallel.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

// Calls body(bins, item) on each item, which reads about this many slots.
template <class Body>
void for_bin_items(const Context& context, const SampleOp& op, i64 count, i64 slots, Body body) {
  const Bins bins(op.population);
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
  i32 most = 0;
  for (i64 row = 0, end = op.population.group->capacity; row < end; ++row) {
    most = std::max(most, op.population.uses(row));
  }
  *op.most = most;
}

void weigh_attempts(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.batches() * kBatchAttempts, kBinRoom,
                [&](const Bins& bins, i64 i) { op.weigh_attempt(bins, i); });
}

void draw_evenly(const Context& context, const SampleOp& op) {
  const i64 batches = op.streams * op.batches();
  for_bin_items(context, op, batches, kBatchAttempts * kBinRoom, [&](const Bins& bins, i64 batch) {
    Draw chosen[kBatchDraws];
    i32 successes = 0;
    for (i32 number = 0; bins.rows && number < kBatchAttempts && successes < kBatchDraws; ++number) {
      const i64 later = op.attempt(bins, batch, number + 4).bin;
      prefetch(bins.slots + bins.first_slot(later), 3 * kBinKeys * sizeof(Slot));
      const Draw tried = op.attempt(bins, batch, number);
      if (op.succeeds(bins, batch, number, tried)) chosen[successes++] = tried;
    }
    for (i32 place = 0; place < kBatchDraws; ++place) {
      op.deliver_in_batch(bins, batch, place, successes ? chosen[place % successes] : op.nothing());
    }
  });
}

void weigh_bins(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.population.most_bins, kBinRoom,
                [&](const Bins& bins, i64 bin) { op.bin_weights[bin] = bins.weigh(bin); });
}

void draw_by_weight(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.count, kBinRoom,
                [&](const Bins& bins, i64 i) { op.draw_by_weight(bins, i); });
}

void pick_keys(const Context& context, const SampleOp& op) {
  for_bin_items(context, op, op.streams * op.count, kBinRoom,
                [&](const Bins& bins, i64 i) { op.pick_key(bins, i, op.draws[i]); });
}

}  // namespace

std::optional<Operation> find_sample_operation(const Request& request) {
  HPS_OFFER(copy_keys)
  HPS_OFFER(most_uses)
  HPS_OFFER(weigh_attempts)
  HPS_OFFER(draw_evenly)
  HPS_OFFER(weigh_bins)
  HPS_OFFER(draw_by_weight)
  HPS_OFFER(pick_keys)
  return std::nullopt;
}

}  // namespace heterps::cpu
