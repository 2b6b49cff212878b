// Applying a rule to summed gradients. These loops are most of the time that a build takes, so they
// are compiled in several small push_*.cpp files at once. Only those include this header.
#pragma once

#include <optional>

#include "../common/row.h"
#include "push.h"

namespace heterps::cpu {

HPS_FN float sum_of_squares(const float* g, i64 dim) {
  using Lanes = float __attribute__((vector_size(32)));
  Lanes sums = {}, part;
  i64 c = 0;
#pragma GCC unroll 4
  for (; c + 8 <= dim; c += 8) {
    memcpy(&part, g + c, sizeof part);
    sums += part * part;
  }
  float total = ((sums[0] + sums[4]) + (sums[1] + sums[5])) +
                ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (; c < dim; ++c) total += g[c] * g[c];
  return total;
}

// Starts the updates of rows. A rule such as Adam spends most of its time here, on a function of
// one number that many rows share, so its results are remembered.
template <class Rule>
class Starter {
 public:
  Update<Rule> operator()(const TableGroup& group, const Located& target,
                          const KeyCounts& key_counts, i64 id, int dim, const float* g,
                          float squares, float* row_state) {
    const i32 table = target.list.tables[id];
    auto sum = [&](auto term) {
      float total = 0.0f;
      for (int c = 0; c < dim; ++c) total += term(g[c], c);
      return total;
    };
    auto start = [&] {
      return Update<Rule>::begin(group, group.tables[table], target, key_counts, id, dim, row_state,
                                 squares / dim, sum);
    };
    if constexpr (!kRemembers) {
      return start();
    } else {
      const u64 name = (u64)table << 32 | bits_of(*row_state);
      Memo& memo = memos_[high_product(name * kGolden, kMemos)];
      if (!memo.update || memo.name != name) memo = {name, start(), *row_state};
      *row_state = memo.row_state;
      return *memo.update;
    }
  }

 private:
  static constexpr bool kRemembers =
      Rule::kPerRow == 1 && !Rule::kUsesMeanSquare && !Rule::kCountsClicks;
  static constexpr int kMemos = 256;  // They fit in the first cache.
  struct Memo {
    u64 name;
    std::optional<Update<Rule>> update;
    float row_state;
  };
  Memo memos_[kRemembers ? kMemos : 1];
};

// Updates the row of unique key `id` by `g`, unless a result is not finite.
template <class Element, class Rule, class Dim>
bool update_row(const TableGroup& group, const Located& target, i64 id, Dim dim,
                const Update<Rule> update, const float* row_state, const float* g) {
  using Stored = typename Element::Stored;
  constexpr int kStates = Rule::kPerElement;
  const i32 row = target.rows[id];
  Stored* vector = cells<Stored>(group, kVector, row, dim);
  float* state = cells<float>(group, kElementState, row, kStates * dim);
  alignas(kLineBytes) float new_vector[kMaxDim], new_state[kStates * kMaxDim + 1];
  int bad = 0;
  for (int k = 0; k < Rule::kPerRow; ++k) bad |= !within(row_state[k], kFloatMax);
  auto update_column = [&](i64 c) {
    float own[kStates + 1];
    for (int k = 0; k < kStates; ++k) own[k] = state[k * dim + c];
    new_vector[c] = update.element(Element::load(vector[c]), g[c], own, c);
    int bad = !within(new_vector[c], Element::kMax);
    for (int k = 0; k < kStates; ++k) bad |= !within(new_state[k * dim + c] = own[k], kFloatMax);
    return bad;
  };
  const i64 width = dim;
#pragma omp simd reduction(| : bad)
  for (i64 c = 0; c < width; ++c) bad |= update_column(c);
  if (bad) return false;
  const u64 noise = rounding_stream(group, target.list.keys[id], target.list.tables[id]);
  for_columns(dim, [&](i64 c) { vector[c] = Element::stochastic(new_vector[c], draw(noise, c)); });
  for (int k = 0; k < kStates; ++k) {
    for_columns(dim, [&](i64 c) { state[k * dim + c] = new_state[k * dim + c]; });
  }
  std::copy_n(row_state, Rule::kPerRow, cells<float>(group, kRowState, row, Rule::kPerRow));
  update.commit();
  return true;
}

// An update is one long chain of dependent steps. Rows go through each step in blocks, so that
// their chains overlap. A block's sums stay in the first cache.
constexpr i64 kBlockRows = 16, kBlockFloats = 1024;

// Updates every key's row. For a range of keys, gradient_of(begin, end) gives a function that
// writes the gradients of a block of them, as gradient(begin, end, sums).
template <class Element, class Rule, class Dim, class GradientOf>
void update_rows(const Context& context, const Located& given, const KeyCounts& key_counts,
                 i64 work, Dim given_dim, GradientOf gradient_of) {
  using Stored = typename Element::Stored;
  for_ranges(context, given.list.size(), work, [&](i64 begin, i64 end) {
    const Located target = given;
    const TableGroup group = *target.group;
    const auto gradient = gradient_of(begin, end);
    const Dim dim = given_dim;
    Starter<Rule> start;
    auto prefetch_elements = [&](i64 id) {
      const i32 row = id < end ? target.rows[id] : kMissing;
      if (row < 0) return;
      prefetch_row(cells<Stored>(group, kVector, row, dim), dim);
      const float* state = cells<float>(group, kElementState, row, Rule::kPerElement * dim);
      for (int k = 0; k < Rule::kPerElement; ++k) prefetch_row(state + k * dim, dim);
    };
    auto prefetch_state = [&](i64 id) {
      const i32 row = id < end ? target.rows[id] : kMissing;
      if (row < 0) return;
      const float* state = cells<float>(group, kRowState, row, Rule::kPerRow);
      if (Rule::kPerRow) prefetch(state);
      if (Rule::kPerRow > 1) prefetch(state + Rule::kPerRow - 1);
      prefetch(cell<Marks>(group, kMarks, row));
    };
    struct Pending {
      std::optional<Update<Rule>> update;
      float squares, row_state[Rule::kPerRow + 1];
    } pending[kBlockRows];
    alignas(kLineBytes) float sums[kMaxDim];
    const i64 block = std::clamp<i64>(kBlockFloats / dim, 1, kBlockRows);
    for (i64 id = begin; id < begin + kRowsAhead; ++id) prefetch_elements(id), prefetch_state(id);
    for (; begin < end; begin += block) {
      const i64 count = least(block, end - begin);
      gradient(begin, begin + count, sums);
      for (i64 j = 0; j < count; ++j) {
        pending[j].squares = Rule::kUsesMeanSquare ? sum_of_squares(sums + j * dim, dim) : 0.0f;
      }
      for (i64 j = 0, id = begin; j < count; ++j, ++id) {
        prefetch_state(id + kRowsAhead);
        auto& [update, squares, row_state] = pending[j];
        const i32 row = target.rows[id], table = target.list.tables[id];
        update.reset();
        if (row < 0 || group.tables[table].frozen || Update<Rule>::is_void(key_counts, id)) {
          continue;
        }
        // A needless store would take the line, which 32 rows share, from the other threads.
        if (!cell<Marks>(group, kMarks, row)->changed) mark_changed(group, row);
        std::copy_n(cells<float>(group, kRowState, row, Rule::kPerRow), Rule::kPerRow, row_state);
        update.emplace(
            start(group, target, key_counts, id, dim, sums + j * dim, squares, row_state));
      }
      for (i64 j = 0, id = begin; j < count; ++j, ++id) {
        prefetch_elements(id + kRowsAhead);
        if (!pending[j].update) continue;
        if (!update_row<Element>(group, target, id, dim, *pending[j].update, pending[j].row_state,
                                 sums + j * dim)) {
          count_dropped(group, target.list.tables[id]);
        }
      }
    }
  });
}

template <class Element, class Rule, class Dim>
void push_rows(const Context& context, const PushOp& op, Dim dim) {
  const i64 occurrences = op.segments.starts[op.target.list.size()];
  update_rows<Element, Rule>(context, op.target, op.key_counts, occurrences, dim,
                             [&](i64 begin, i64 end) { return Summer(op, dim, begin, end); });
}

template <class Element, class Rule>
void apply(const Context& context, const ApplyOp& op) {
  if (op.factor.blocks(*op.target.group)) return;
  const float factor = op.factor.value();
  const i64 count = op.target.list.size(), dim = context.dim;
  auto scaled = [=](i64 begin, i64 end, float* sums) {
    const float* given = op.sums + begin * dim;
    for_columns((end - begin) * dim, [&](i64 c) { sums[c] = factor * given[c]; });
  };
  update_rows<Element, Rule>(context, op.target, op.key_counts, count, dim,
                             [&](i64, i64) { return scaled; });
}

// Compiles a rule's push for float32 rows of one fixed dim. See `with_dim`.
#define HPS_COMPILE_FOR_DIM(Rule, dim) \
  template void push_rows<Float32, Rule>(const Context&, const PushOp&, Fixed<dim>);

// Compiles a rule's push and apply for rows of any dim.
#define HPS_COMPILE_FOR_ELEMENT(Rule, Element)                                \
  template void push_rows<Element, Rule>(const Context&, const PushOp&, i64); \
  template void apply<Element, Rule>(const Context&, const ApplyOp&);

}  // namespace heterps::cpu
