// The operations that sum gradients and update rows.
#include "push.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

template <class Dim>
void reduce_rows(const Context& context, const ReduceOp& given, Dim dim) {
  const i64 unique = given.target.list.size();
  for_ranges(context, unique, given.segments.starts[unique], [&](i64 begin, i64 end) {
    const ReduceOp op = given;
    Summer<Dim>(op, dim, begin, end).keys(begin, end, [&](i64 id) {
      if (id + kAhead < end) prefetch_to_write(op.sum_of(id + kAhead, dim), 4 * dim);
      return op.sum_of(id, dim);
    });
  });
}

void reduce(const Context& context, const ReduceOp& op) {
  with_dim<true>(context.dim, [&](auto dim) { reduce_rows(context, op, dim); });
}

template <class Element, class Rule>
void push(const Context& context, const PushOp& op) {
  if (*op.target.group->fault.word) return;
  with_dim<std::is_same_v<Element, Float32> && !Rule::kCountsClicks>(
      context.dim, [&](auto dim) { push_rows<Element, Rule>(context, op, dim); });
}

void accumulate(const Context& context, const AccumulateOp& op) {
  const i32 kept = op.kept ? *op.kept : 0;
  const i64 dim = context.dim;
  for_items(context, op.list.size(), [&](i64 i) {
    const i32 id = op.inverse[i];
    float* to = op.to + id * dim;
    for (int c = 0; c < dim; ++c) to[c] = (id < kept ? to[c] : 0.0f) + op.from[i * dim + c];
  });
}

void squares(const Context& context, const SquaresOp& op) {
  const i64 count = op.target.list.size(), dim = context.dim;
  for_ranges(context, kNormShares, count, [&](i64 begin, i64 end) {
    std::fill(op.shares + begin, op.shares + end, 0.0);
    for (i64 base = 0; base < count; base += kNormShares) {
      for (i64 i = base + begin; i < std::min(base + end, count); ++i) {
        if (!op.counts(i)) continue;
        double total = 0.0;
        for (int c = 0; c < dim; ++c) total += (double)op.sums[i * dim + c] * op.sums[i * dim + c];
        op.shares[i - base] += total;
      }
    }
  });
}

void publish_counts(const Context&, const PublishCountsOp& op) {
  for (i64 i = 0; i < std::max<i64>(op.tables, 1); ++i) op(i);
}

}  // namespace

std::optional<Operation> find_push_operation(const Request& request) {
  HPS_OFFER(reduce)
  HPS_OFFER_BY_RULE(push)
  HPS_OFFER_BY_RULE(apply)
  HPS_OFFER(accumulate)
  HPS_OFFER(squares)
  HPS_OFFER(publish_counts)
  return std::nullopt;
}

}  // namespace heterps::cpu
