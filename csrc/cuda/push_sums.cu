// Making and combining the summed gradients of unique keys.
#include "reduce.cuh"

using namespace heterps;

// The sink that writes the sums out.
struct Writer {
  const ReduceOp& op;

  struct Target {
    float* to;

    HPS_FN Target of_lane(int lane) const { return {from_subwarp_lane(to, lane)}; }
  };

  HPS_FN Target target(i32 id) const { return {id < 0 ? nullptr : op.sum_of(id, kDim)}; }
  HPS_FN Target open(Target target) const { return target; }
  HPS_FN void take(Target target, i64, const Vector& sum) const {
    if (target.to) sum.store(target.to);
  }
};

// As many as fit without spills.
constexpr int kReduceBlocks = kLaneFloats <= 8 ? 4 : kLaneFloats <= 16 ? 3 : 1;

HPS_KERNEL_FITTING(kReduceBlocks) reduce(ReduceOp op, ReduceScratch scratch) {
  follow();
  reduce_segments(op, scratch, Writer{op});
}

HPS_KERNEL accumulate(AccumulateOp op) {
  const i32 kept = op.kept ? *op.kept : 0;
  for_items_by_subwarp(op.list.size(), [&](i64 item) {
    const i64 id = op.inverse[item];
    Vector from, to;
    from.load(op.from + item * kDim);
    to.clear();
    if (id < kept) to.load(op.to + id * kDim);
    for_elements([&](int i, int) { to[i] += from[i]; });
    to.store(op.to + id * kDim);
  });
}

HPS_KERNEL squares(SquaresOp op) {
  const i64 count = op.target.list.size();
  for_items_by_subwarp(kNormShares, [&](i64 share) {
    double total = 0.0;
    for (i64 id = share; id < count; id += kNormShares) {
      Vector sum;
      sum.load(op.sums + id * kDim);
      if (!op.counts(id)) continue;
      for_elements([&](int i, int) { total += (double)sum[i] * sum[i]; });
    }
    total = subwarp_sum(total);
    if (subwarp_lane() == 0) op.shares[share] = total;
  });
}
