// Summing gradients by key, and applying a rule to the sums.
#pragma once

#include "../common/row.h"
#include "../common/store_ops.h"
#include "parallel.h"

namespace heterps::cpu {

inline void sum_piece(const ReduceOp& op, int dim, i32 begin, i32 end, float* __restrict sum) {
  const i32 last = op.segments.starts[op.target.list.size()];
  for (i32 at = begin; at < end; ++at) {
    if (at + kAhead < last) prefetch(op.grad.at(op.segments.cells[at + kAhead]), 4 * dim);
    const float* grad = op.grad.at(op.segments.cells[at]);
    const float scale = op.segments.scales ? op.segments.scales[at] : 1.0f;
    for (int c = 0; c < dim; ++c) sum[c] = (at == begin ? 0.0f : sum[c]) + scale * grad[c];
  }
}

// The same tree of pieces as on the GPU.
__attribute__((noinline)) inline void sum_tree(const ReduceOp& op, int dim, i32 begin, i32 end,
                                               float* __restrict sum) {
  if (end - begin <= kPiece) return sum_piece(op, dim, begin, end, sum);
  i64 span = kPiece;
  while (span * kFanIn < end - begin) span *= kFanIn;
  float child[kMaxDim];
  std::fill_n(sum, dim, 0.0f);
  for (i64 at = begin; at < end; at += span) {
    sum_tree(op, dim, (i32)at, (i32)std::min<i64>(at + span, end), child);
    for (int c = 0; c < dim; ++c) sum[c] += child[c];
  }
}

inline void sum_segment(const ReduceOp& op, int dim, i64 id, float* sum) {
  const i32 begin = op.segments.starts[id], end = op.segments.starts[id + 1];
  end - begin <= kPiece ? sum_piece(op, dim, begin, end, sum) : sum_tree(op, dim, begin, end, sum);
}

inline float sum_of_squares(const float* g, int dim) {
  using Lanes = float __attribute__((vector_size(32)));
  Lanes sums = {}, part;
  int c = 0;
  for (; c + 8 <= dim; c += 8) {
    memcpy(&part, g + c, sizeof part);
    sums += part * part;
  }
  float total = ((sums[0] + sums[4]) + (sums[1] + sums[5])) +
                ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (; c < dim; ++c) total += g[c] * g[c];
  return total;
}

// Updates the row of distinct key `id` by `g`, unless a result is not finite.
template <class Element, class Rule>
void update_row(const Store& store, const Located& target, const Tally& tally, int dim, i64 id,
                const float* g) {
  constexpr int kStates = Rule::kPerElement;
  const i32 row = target.rows[id], table = target.list.tables[id];
  if (row < 0 || store.tables[table].frozen || Update<Rule>::is_void(tally, id)) return;
  mark_changed(store, row);
  auto* vector = cells<typename Element::Stored>(store, kVector, row, dim);
  float* state = cells<float>(store, kElementState, row, kStates * dim);
  float* row_state = cells<float>(store, kRowState, row, Rule::kPerRow);

  float new_vector[kMaxDim], new_state[kStates * kMaxDim + 1], new_row_state[Rule::kPerRow + 1];
  std::copy_n(row_state, Rule::kPerRow, new_row_state);
  const float mean_square = Rule::kUsesMeanSquare ? sum_of_squares(g, dim) / dim : 0.0f;
  auto sum = [&](auto term) {
    float total = 0.0f;
    for (int c = 0; c < dim; ++c) total += term(g[c], c);
    return total;
  };
  const auto update = Update<Rule>::begin(store, store.tables[table], target, tally, id, dim,
                                          new_row_state, mean_square, sum);
  int bad = 0;
  for (int k = 0; k < Rule::kPerRow; ++k) bad |= !within(new_row_state[k], kFloatMax);
  for (int c = 0; c < dim; ++c) {
    float own[kStates + 1];
    for (int k = 0; k < kStates; ++k) own[k] = state[k * dim + c];
    new_vector[c] = update.element(Element::load(vector[c]), g[c], own, c);
    bad |= !within(new_vector[c], Element::kMax);
    for (int k = 0; k < kStates; ++k) bad |= !within(new_state[k * dim + c] = own[k], kFloatMax);
  }
  if (bad) return count_dropped(store, table);

  const u64 noise = rounding_stream(store, target.list.keys[id], table);
  for (int c = 0; c < dim; ++c) vector[c] = Element::stochastic(new_vector[c], draw(noise, c));
  for (int c = 0; c < kStates * dim; ++c) state[c] = new_state[c];
  std::copy_n(new_row_state, Rule::kPerRow, row_state);
  update.commit();
}

// Updates every key's row by the gradient that gradient(id, g) writes.
template <class Element, class Rule, class Gradient>
void update_rows(const Context& context, const Located& target, const Tally& tally, i64 work,
                 Gradient gradient) {
  using Stored = typename Element::Stored;
  const Store store = *target.store;
  const int dim = context.dim, states = Rule::kPerElement * dim;
  for_ranges(context, target.list.size(), work, [&](i64 begin, i64 end) {
    float g[kMaxDim];
    for (i64 id = begin; id < end; ++id) {
      const i32 next = id + kAhead < end ? target.rows[id + kAhead] : kMissing;
      if (next >= 0) {
        prefetch(cells<Stored>(store, kVector, next, dim), dim * sizeof(Stored));
        prefetch(cells<float>(store, kElementState, next, states), 4 * states);
        prefetch(cells<float>(store, kRowState, next, Rule::kPerRow), 4 * Rule::kPerRow);
        prefetch(cell<Marks>(store, kMarks, next), 1);
      }
      gradient(id, g);
      update_row<Element, Rule>(store, target, tally, dim, id, g);
    }
  });
}

inline void reduce(const Context& context, const ReduceOp& op) {
  const i32* starts = op.segments.starts;
  const i64 distinct = op.target.list.size();
  for_ranges(context, distinct, starts[distinct], [&](i64 begin, i64 end) {
    for (i64 id = begin; id < end; ++id) {
      sum_segment(op, context.dim, id, op.sum_of(id, context.dim));
    }
  });
}

struct PushOp : ReduceOp {
  Tally tally;
};

template <class Element, class Rule>
void push(const Context& context, const PushOp& op) {
  if (*op.target.store->fault.word) return;
  const i64 occurrences = op.segments.starts[op.target.list.size()];
  update_rows<Element, Rule>(context, op.target, op.tally, occurrences,
                             [&](i64 id, float* g) { sum_segment(op, context.dim, id, g); });
}

template <class Element, class Rule>
void apply(const Context& context, const ApplyOp& op) {
  if (op.factor.blocks(*op.target.store)) return;
  const float factor = op.factor.value();
  const i64 count = op.target.list.size();
  update_rows<Element, Rule>(context, op.target, op.tally, count, [&](i64 id, float* g) {
    for (int c = 0; c < context.dim; ++c) g[c] = factor * op.sums[id * context.dim + c];
  });
}

inline void accumulate(const Context& context, const AccumulateOp& op) {
  const i32 kept = op.kept ? *op.kept : 0;
  const i64 dim = context.dim;
  for_items(context, op.list.size(), [&](i64 i) {
    const i32 id = op.restore[i];
    float* to = op.to + id * dim;
    for (int c = 0; c < dim; ++c) to[c] = (id < kept ? to[c] : 0.0f) + op.from[i * dim + c];
  });
}

inline void squares(const Context& context, const SquaresOp& op) {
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

}  // namespace heterps::cpu
