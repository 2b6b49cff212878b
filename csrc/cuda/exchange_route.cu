// Receiving keys from other ranks, and finding their rows in the peers' windows.
#include "../common/exchange_ops.h"
#include "block.cuh"

using namespace heterps;

// One block, with a thread for each peer.
HPS_KERNEL survey(SurveyOp op) {
  const Scan<i32> scan = block_scan(threadIdx.x < op.count ? op.visit(threadIdx.x) : 0);
  if (threadIdx.x < op.count) op.starts[threadIdx.x] = (i32)least<i64>(scan.before, op.bound);
  if (threadIdx.x == 0) op.starts[op.count] = (i32)least<i64>(scan.total, op.bound);
}

HPS_KERNEL receive_keys(ReceiveKeysOp op) {
  for_items(max((i64)op.from.size(), op.from.count), [&](i64 i) {
    if (i < op.from.count) op.from.count_bytes(i, sizeof(Packet));
    if (i >= least<i64>(op.from.size(), op.bound)) return;
    if (is_fatal(*op.fault.word)) return op.unpack(i, {0, 0, kPadding});
    op.unpack(i, *(const Packet*)op.from.at(op.from.part_of((i32)i), (i32)i, sizeof(Packet)));
  });
}

HPS_KERNEL add_count(AddCountOp op) {
  if (threadIdx.x == 0) op();
}

HPS_KERNEL aim(AimOp op) {
  for_items(max((i64)op.from.size(), op.from.count), [&](i64 i) {
    if (i < op.from.count) op.from.count_bytes(i, 4 * op.dim);
    if (i < op.cell_count()) op.aim(i, [&](i32 item) { return op.base(op.from.part_of(item)); });
  });
}

HPS_KERNEL largest(LargestOp op) { for_items(op.size, op); }
