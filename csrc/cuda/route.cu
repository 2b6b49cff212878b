// Moving keys between ranks. The sort between choose_parts and pack_keys is that of group.cu.
#include "../common/exchange_ops.h"
#include "block.cuh"
#include "pieces.cuh"

using namespace heterps;

// Leaves each key's part in `slots`.
HPS_KERNEL choose_parts(PartitionOp op) {
  const i64 count = op.list.size();
  for_items(op.list.bound, [&](i64 i) { op.slots[i] = i < count ? op.part(i) : kPadding; });
}

HPS_KERNEL pack_keys(PartitionOp op, const Entry* sorted, const i32* part_sizes) {
  for_items(op.parts + 1, [&](i64 part) {
    i32 start = 0;
    for (i64 earlier = 0; earlier < part; ++earlier) start += part_sizes[earlier];
    op.starts[part] = start;
  });
  for_items(op.list.size(), [&](i64 slot) { op.pack(sorted[slot].position, (i32)slot); });
}

// One block, with a thread for each peer.
HPS_KERNEL survey(SurveyOp op) {
  const Scan<i32> scan = block_scan(threadIdx.x < op.count ? op.visit(threadIdx.x) : 0);
  if (threadIdx.x < op.count) op.starts[threadIdx.x] = (i32)least<i64>(scan.before, op.bound);
  if (threadIdx.x == 0) op.starts[op.count] = (i32)least<i64>(scan.total, op.bound);
}

HPS_KERNEL receive_keys(ReceiveKeysOp op) { for_items(max(op.bound, op.from.count), op); }

HPS_KERNEL aim(AimOp op) { for_items(max((i64)op.from.size(), op.from.count), op); }

HPS_KERNEL largest(LargestOp op) { for_items(op.size, op); }
