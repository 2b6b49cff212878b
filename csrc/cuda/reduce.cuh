// Sums each distinct key's gradients, in an order that depends on that key's occurrences alone.
#pragma once

#include "pieces.cuh"
#include "team.cuh"

namespace heterps {

struct ReduceScratch {
  Pieces pieces;
  float* partials;  // [piece][kDim]
};

HPS_FN void sum_piece(const ReduceOp& op, i32 begin, i32 end, Vector& sum) {
  sum.clear();
  for (i32 at = begin; at < end; at += kDepth) {
    Cell cells[kDepth];
    float scales[kDepth];
    Vector grads[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const i32 entry = least(at + k, end - 1);
      cells[k] = op.segments.cells[entry];
      scales[k] = op.segments.scales ? op.segments.scales[entry] : 1.0f;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (at + k < end) grads[k].load(op.grad.at(cells[k]), op.grad.aligned);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (at + k < end) for_elements([&](int i, int) { sum[i] += scales[k] * grads[k][i]; });
    }
  }
}

// Adds `count` partial sums that other blocks wrote during this launch, hence the loads from L2.
HPS_FN void sum_partials(const float* partials, i64 stride, i32 count, Vector& sum) {
  sum.clear();
#pragma unroll kDepth
  for (i32 k = 0; k < count; ++k) {
    for_elements([&](int i, int c) { sum[i] += __ldcg(partials + k * stride * kDim + c); });
  }
}

// Carries the sum of piece `index` up its segment's tree. At each node the last team to arrive
// adds the children in order and goes on, so no team waits. True for the team at the root.
HPS_FN bool climb(const ReduceScratch& scratch, i32 first, i32 pieces, i32 index, Vector& sum) {
  float* partials = scratch.partials + (i64)first * kDim;
  for (i32 level = 0, stride = 1; stride < pieces; ++level, stride *= kFanIn) {
    const i32 lead = index - index % (stride * kFanIn);
    const i32 children = least(kFanIn, ceil_div(pieces - lead, stride));
    if (children == 1) continue;
    sum.store(partials + (i64)index * kDim);
    __threadfence();  // Each lane's part must be visible before the team's arrival is.
    __syncwarp(team_mask());
    // Nodes that share a lead differ in level, and each spans more pieces than its level.
    u32* arrivals = &scratch.pieces.items[first + lead + level].arrivals;
    const u32 last = children - 1;
    const u32 before = team_lane() == 0 ? atomicInc(arrivals, last) : 0;  // Wraps back to 0.
    if (from_team_lane(before, 0) != last) return false;
    __threadfence();  // The children's sums must be read after their arrivals.
    sum_partials(partials + (i64)lead * kDim, stride, children, sum);
    index = lead;
  }
  return true;
}

// Calls finish(id, sum) on one team for each distinct key. expect(id) comes before the sum of a
// short segment, to start the loads that `finish` will need.
template <class Expect, class Finish>
HPS_FN void reduce_segments(const ReduceOp& op, const ReduceScratch& scratch, Expect expect,
                            Finish finish) {
  const i32 pieces = *scratch.pieces.count;
  // Pieces come first: their trees then finish behind the short segments.
  for_items_by_team(pieces + op.target.list.size(), [&](i64 item) {
    const bool whole = item >= pieces;
    const i32 id = whole ? (i32)(item - pieces) : scratch.pieces.items[item].id;
    const i32 first = whole ? 0 : scratch.pieces.items[item].first;
    const i32 index = whole ? 0 : (i32)item - first;
    const i32 begin = op.segments.starts[id], end = op.segments.starts[id + 1];
    if (whole) expect(id);
    if (whole && end - begin > kPiece) return;
    Vector sum;
    sum_piece(op, begin + index * kPiece, least(begin + (index + 1) * kPiece, end), sum);
    if (whole || climb(scratch, first, ceil_div(end - begin, kPiece), index, sum)) finish(id, sum);
  });
}

}  // namespace heterps
