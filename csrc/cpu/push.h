// Summing gradients by key, and the updates that push_update.h defines.
#pragma once

#include "../common/push_ops.h"
#include "casts.h"

namespace heterps::cpu {

// Sums the gradients of a range of keys. It is small, so that a loop can keep its own copy in
// registers.
template <class Dim>
struct Summer {
  Segments segments;
  Matrix grad;
  Dim dim;
  i64 last;

  Summer(const ReduceOp& op, Dim given_dim, i64 begin, i64 end)
      : segments(op.segments), grad(op.grad), dim(given_dim), last(op.segments.starts[end]) {
    const i64 first = segments.starts[begin];
    grad.with_element([&](auto element) {
      for (i64 at = first; at < first + kRowsAhead; ++at) fetch<decltype(element)>(at);
    });
  }

  template <class Grad>
  HPS_FN void fetch(i64 at) const {
    if (at < last) prefetch_row(grad.at<Grad>(segments.cells[at]), dim);
  }

  template <class Grad, class SoFar>
  HPS_FN void add(i64 at, float* sum, SoFar so_far) const {
    fetch<Grad>(at + kRowsAhead);
    const float scale = segments.scale(at);
    for_widened<Grad>(grad.at<Grad>(segments.cells[at]), dim,
                      [&](i64 c, float g) { sum[c] = so_far(c) + scale * g; });
  }

  template <class Grad>
  HPS_FN void piece(i64 begin, i64 end, float* sum) const {
    add<Grad>(begin, sum, [](i64) { return 0.0f; });
    for (i64 at = begin + 1; at < end; ++at) add<Grad>(at, sum, [&](i64 c) { return sum[c]; });
  }

  // The same tree of pieces as on the GPU.
  template <class Grad>
  __attribute__((noinline)) static void tree(const Summer summer, i64 begin, i64 end, float* sum) {
    i64 span = kPiece;
    while (span * kFanIn < end - begin) span *= kFanIn;
    auto add_children = [&](i64) {
      alignas(kLineBytes) float child[kMaxDim];
      for_columns(summer.dim, [&](i64 c) { sum[c] = 0.0f; });
      for (i64 at = begin; at < end; at += span) {
        summer.range<Grad>(at, least(at + span, end), child);
        for_columns(summer.dim, [&](i64 c) { sum[c] += child[c]; });
      }
    };
    run_part(add_children, 0);
  }

  template <class Grad>
  HPS_FN void range(i64 begin, i64 end, float* sum) const {
    end - begin <= kPiece ? piece<Grad>(begin, end, sum) : tree<Grad>(*this, begin, end, sum);
  }

  // Writes the sums of keys [begin, end), each at sum_of(id).
  template <class SumOf>
  HPS_FN void keys(i64 begin, i64 end, SumOf sum_of) const {
    grad.with_element([&](auto element) {
      for (i64 id = begin; id < end; ++id) {
        range<decltype(element)>(segments.starts[id], segments.starts[id + 1], sum_of(id));
      }
    });
  }

  // Writes them one after another. It is not inlined, so that the rules share its code.
  __attribute__((noinline)) void operator()(i64 begin, i64 end, float* sums) const {
    auto sum_keys = [&](i64) {
      const Summer own = *this;
      own.keys(begin, end, [=, dim = dim](i64 id) { return sums + (id - begin) * dim; });
    };
    run_part(sum_keys, 0);
  }
};

template <class Element, class Rule, class Dim>
void push_rows(const Context& context, const PushOp& op, Dim dim);

template <class Element, class Rule>
void apply(const Context& context, const ApplyOp& op);

}  // namespace heterps::cpu
