// The dense allreduce, with a block for each span.
#include "crew.cuh"

using namespace heterps;

HPS_KERNEL_FITTING(kCrewsFitting) all_reduce(const __grid_constant__ AllreduceOp op) {
  Crew crew = {op};
  all_reduce_span<HPS_ELEMENT>(op, HPS_RANKS, crew);
  crew.leave();
}
