// Operations on a table group's index and its small structures.
#include "../common/policy_ops.h"
#include "../common/pull_ops.h"
#include "claims.cuh"

using namespace heterps;

HPS_KERNEL find(Located op) {
  follow();
  const TableGroup group = *op.group;
  for_items(op.list.size(), [&](i64 i) {
    op.rows[i] = find_row(group, op.list.keys[i], op.list.tables[i]);
  });
}

HPS_KERNEL pick_rows(Located op, const i32* first_positions, const i32* by_position) {
  follow();
  pick(op, first_positions, by_position);
}

HPS_KERNEL redirect(RedirectOp op) {
  follow();
  for_items(op.count, op);
}

HPS_KERNEL claim(Located op) {
  for_missing_keys(op, [](auto&&... key) { return claim_rows(key...); });
}

HPS_KERNEL erase(EraseOp op) {
  const i64 count = op.list.size();
  for_items_by_block(count, [&](i64 i) {
    const i32 table = i < count ? op.list.tables[i] : kPadding;
    release_rows(*op.group, i < count ? op.find(i) : Found{}, table, op.recorded);
  });
}

HPS_KERNEL count(CountOp op) {
  follow();
  const TableGroup group = *op.target.group;
  const i64 keys = op.target.list.size();
  for_items_by_block(keys, [&](i64 i) {
    const Found left = i < keys ? op.count(group, i) : Found{};
    if (op.waiting) release_rows(*op.waiting, left, i < keys ? op.target.list.tables[i] : kPadding);
  });
}

HPS_KERNEL pin(PinOp op) { for_items(op.list.size(), op); }

HPS_KERNEL list(ListOp op) {
  Slot* slots = op.group->slots + op.begin;
  for_items_by_warp(op.end - op.begin, [&](i64 i) {
    const bool wanted = i < op.end - op.begin && op.wants(slots[i]);
    const u32 wanting = __ballot_sync(kWholeWarp, wanted);
    const i64 at = wanting ? take_tickets(op.cursor, wanting, 1) : 0;
    if (wanted) op.take(slots[i], at);
  });
}

HPS_KERNEL rehash(RehashOp op) { for_items(op.from_count, op); }

HPS_KERNEL probes(ProbesOp op) { for_items(op.runs, op); }

HPS_KERNEL publish_counts(PublishCountsOp op) {
  follow();
  for_items(op.tables ? op.tables : 1, op);
}

// Words passed as a kernel's arguments need no staging buffer and no wait, and a graph keeps them.
struct Words {
  i64 items[kBlock];
};

HPS_KERNEL upload(i64* to, i64 count, const __grid_constant__ Words words) {
  if (threadIdx.x < count) to[threadIdx.x] = words.items[threadIdx.x];
}
