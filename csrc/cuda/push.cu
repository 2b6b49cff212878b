// Applying a rule to summed gradients, alone or fused with the sum.
#include "reduce.cuh"

using namespace heterps;
using Rule = HPS_RULE;

constexpr int kStates = Rule::kPerElement;

HPS_FN void prefetch(const void* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

HPS_FN void prefetch_row(const Store& store, i32 row) {
  if (row < 0) return;
  for_chunks([&](int, int column) {
    prefetch(cells<Stored>(store, kVector, row, kDim) + column);
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      prefetch(cells<float>(store, kElementState, row, kStates * kDim) + k * kDim + column);
    }
  });
  if (Rule::kPerRow) prefetch(cells<float>(store, kRowState, row, Rule::kPerRow));
}

// Updates the row of distinct key `id` by `g`, unless a result is not finite.
HPS_FN void update_row(const Store& store, const Located& target, const Tally& tally, i64 id,
                       const Vector& g) {
  const i32 row = target.rows[id], table = target.list.tables[id];
  if (row < 0) return;
  Stored* vector = cells<Stored>(store, kVector, row, kDim);
  float* state = cells<float>(store, kElementState, row, kStates * kDim);
  float* row_state = cells<float>(store, kRowState, row, Rule::kPerRow);

  Share<Stored> stored;
  Vector w, states[kStates + 1];
  float new_row_state[Rule::kPerRow + 1];
  stored.load(vector);
#pragma unroll
  for (int k = 0; k < kStates; ++k) states[k].load(state + k * kDim);
#pragma unroll
  for (int k = 0; k < Rule::kPerRow; ++k) new_row_state[k] = row_state[k];
  // Loads that come after the team's shuffles would be waited for, one after another.
  const Table& config = store.tables[table];
  if (config.frozen || Update<Rule>::is_void(tally, id)) return;
  if (team_lane() == 0) mark_changed(store, row);

  auto sum = [&](auto term) {
    float total = 0.0f;
    for_elements([&](int i, int c) { total += term(g[i], c); });
    return team_sum(total);
  };
  const float squares = Rule::kUsesMeanSquare ? sum([](float x, int) { return x * x; }) : 0.0f;
  const auto update =
      Update<Rule>::begin(store, config, target, tally, id, kDim, new_row_state, squares / kDim,
                          sum);
  bool finite = true;
#pragma unroll
  for (int k = 0; k < Rule::kPerRow; ++k) finite &= within(new_row_state[k], kFloatMax);
  for_elements([&](int i, int c) {
    float own[kStates + 1];
#pragma unroll
    for (int k = 0; k < kStates; ++k) own[k] = states[k][i];
    w[i] = update.element(Element::load(stored[i]), g[i], own, c);
    finite &= within(w[i], Element::kMax);
#pragma unroll
    for (int k = 0; k < kStates; ++k) finite &= within(states[k][i] = own[k], kFloatMax);
  });
  // The vote also keeps lane 0 from storing the row's state before the others have used it.
  if (!__all_sync(team_mask(), finite)) {
    if (team_lane() == 0) count_dropped(store, table);
    return;
  }

  const u64 noise = rounding_stream(store, target.list.keys[id], table);
  for_elements([&](int i, int c) { stored[i] = Element::stochastic(w[i], draw(noise, c)); });
  stored.store(vector);
#pragma unroll
  for (int k = 0; k < kStates; ++k) states[k].store(state + k * kDim);
  if (team_lane() != 0) return;
#pragma unroll
  for (int k = 0; k < Rule::kPerRow; ++k) row_state[k] = new_row_state[k];
  update.commit();
}

// Wider shares, or more state, would spill under a limit on registers.
constexpr int kPushBlocks =
    kStates || Rule::kCountsClicks || kLaneFloats > 4 ? 1 : kLean ? 5 : 4;

// The tally is a parameter of its own. As a part of `op`, it makes the compiler take the loads of
// gradients in turn, which costs a step 6% on an H200.
HPS_KERNEL_FITTING(kPushBlocks) push(ReduceOp op, Tally tally, ReduceScratch scratch) {
  const Store& store = *op.target.store;
  if (*store.fault.word) return;
  reduce_segments(op, scratch, [&](i32 id) { prefetch_row(store, op.target.rows[id]); },
                  [&](i32 id, const Vector& g) { update_row(store, op.target, tally, id, g); });
}

HPS_KERNEL apply(ApplyOp op) {
  const Store& store = *op.target.store;
  if (op.factor.blocks(store)) return;
  const float factor = op.factor.value();
  for_items_by_team(op.target.list.size(), [&](i64 id) {
    Vector g;
    g.load(op.sums + id * kDim);
    for_elements([&](int i, int) { g[i] *= factor; });
    update_row(store, op.target, op.tally, id, g);
  });
}
