// The counts in the shares of an all-to-all call. A thread is enough for each.
#include "../common/share_ops.h"
#include "block.cuh"

using namespace heterps;

HPS_KERNEL write_counts(WriteCountsOp op) {
  if (threadIdx.x == 0) op();
}

HPS_KERNEL read_counts(ReadCountsOp op) {
  if (threadIdx.x == 0) op();
}
