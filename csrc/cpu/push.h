// Summing gradients by key, and the updates that push_update.h defines.
#pragma once

#include "../common/push_ops.h"
#include "columns.h"

namespace heterps::cpu {

// Sums segments of gradients. It is small, so that a loop can keep its own copy in registers.
template <class Dim>
struct Summer {
  Segments segments;
  Matrix grad;
  Dim dim;
  i64 last;

  Summer(const ReduceOp& op, Dim given_dim)
      : segments(op.segments), grad(op.grad), dim(given_dim),
        last(op.segments.starts[op.target.list.size()]) {}

  template <class Grad, class SoFar>
  HPS_FN void add(i64 at, float* sum, SoFar so_far) const {
    if (at + kAhead < last) prefetch_row(grad.at<Grad>(segments.cells[at + kAhead]), dim);
    const auto* g = grad.at<Grad>(segments.cells[at]);
    const float scale = segments.scale(at);
    for_columns(dim, [&](i64 c) { sum[c] = so_far(c) + scale * cast_from<Grad>(g[c]); });
  }

  template <class Grad>
  HPS_FN void piece(i64 begin, i64 end, float* sum) const {
    add<Grad>(begin, sum, [](i64) { return 0.0f; });
    for (i64 at = begin + 1; at < end; ++at) add<Grad>(at, sum, [&](i64 c) { return sum[c]; });
  }

  // The same tree of pieces as on the GPU. Gradients of 16 bits all come here, so that each rule's
  // loop is compiled for float32 alone.
  __attribute__((noinline)) static void tree(const Summer summer, i64 begin, i64 end, float* sum) {
    i64 span = kPiece;
    while (span * kFanIn < end - begin) span *= kFanIn;
    auto add_children = [&](i64) {
      if (end - begin <= kPiece) {
        return summer.grad.dtype == kOfFloat16 ? summer.piece<Float16>(begin, end, sum)
                                             : summer.piece<BFloat16>(begin, end, sum);
      }
      alignas(kLineBytes) float child[kMaxDim];
      for_columns(summer.dim, [&](i64 c) { sum[c] = 0.0f; });
      for (i64 at = begin; at < end; at += span) {
        summer.range(at, least(at + span, end), child);
        for_columns(summer.dim, [&](i64 c) { sum[c] += child[c]; });
      }
    };
    run_part(add_children, 0);
  }

  HPS_FN void range(i64 begin, i64 end, float* sum) const {
    if (end - begin <= kPiece && grad.dtype == kOfFloat32) return piece<Float32>(begin, end, sum);
    tree(*this, begin, end, sum);
  }

  HPS_FN void operator()(i64 id, float* sum) const {
    range(segments.starts[id], segments.starts[id + 1], sum);
  }
};

template <class Element, class Rule, class Dim>
void push_rows(const Context& context, const PushOp& op, Dim dim);

template <class Element, class Rule>
void apply(const Context& context, const ApplyOp& op);

}  // namespace heterps::cpu
