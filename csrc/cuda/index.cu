// Operations on a store's index and its small structures.
#include "../common/store_ops.h"
#include "block.cuh"

using namespace heterps;

HPS_KERNEL find(Located op) {
  const Store store = *op.store;
  for_items(op.list.size(), [&](i64 i) { op.find(store, i); });
}

HPS_KERNEL erase(EraseOp op) { for_items(op.list.size(), op); }

HPS_KERNEL list(ListOp op) { for_items(op.store->slot_count, op); }

HPS_KERNEL rehash(RehashOp op) { for_items(op.from_count, op); }

HPS_KERNEL probes(ProbesOp op) { for_items(op.runs, op); }

HPS_KERNEL settle(SettleOp op) { for_items(op.tables ? op.tables : 1, op); }

// Words passed as a kernel's arguments need no staging buffer and no wait, and a graph keeps them.
struct Words {
  i64 items[kBlock];
};

HPS_KERNEL upload(i64* to, i64 count, const __grid_constant__ Words words) {
  if (threadIdx.x < count) to[threadIdx.x] = words.items[threadIdx.x];
}
