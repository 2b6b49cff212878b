// The dense allreduce, with a block for each span.
#include "allreduce_block.cuh"

using namespace heterps;

HPS_KERNEL_FITTING(kAllreduceBlocksFitting) all_reduce(const __grid_constant__ AllreduceOp op) {
  ThreadBlock block = {op};
  all_reduce_span<HPS_ELEMENT>(op, HPS_RANKS, block);
  block.leave();
}
