// Applying a rule to summed gradients, alone or fused with the sum.
// State for each element takes registers too.
#define HPS_LANE_CHUNKS (HPS_RULE::kPerElement ? 2 : kUsualChunks)
#include "reduce.cuh"

using namespace heterps;
using Rule = HPS_RULE;

constexpr int kStates = Rule::kPerElement;

// The sink that updates each key's row by its sum, unless a result is not finite.
struct Updater {
  const TableGroup group;
  const Located& keys;
  const KeyCounts& key_counts;

  struct Target {
    i32 row, table;  // The row is below 0 if there is nothing to update.

    HPS_FN Target of_lane(int lane) const {
      return {from_subwarp_lane(row, lane), from_subwarp_lane(table, lane)};
    }
  };

  struct Row : Target {
    Share<Stored> stored;
    Vector states[kStates + 1];
    float row_state[Rule::kPerRow + 1];
    bool changed;
  };

  HPS_FN Target target(i32 id) const {
    if (id < 0) return {kMissing, 0};
    const i32 row = keys.rows[id], table = keys.list.tables[id];
    return {group.tables[table].frozen || Update<Rule>::is_void(key_counts, id) ? kMissing : row,
            table};
  }

  HPS_FN Stored* vector(i32 row) const { return cells<Stored>(group, kVector, row, kDim); }
  HPS_FN float* state(i32 row, int k) const {
    return cells<float>(group, kElementState, row, kStates * kDim) + k * kDim;
  }
  HPS_FN float* row_state(i32 row) const {
    return cells<float>(group, kRowState, row, Rule::kPerRow);
  }

  HPS_FN Row open(Target target) const {
    Row opened = {target};
    if (opened.row < 0) return opened;
    opened.stored.load(vector(opened.row));
    for_each<kStates>([&](int k) { opened.states[k].load(state(opened.row, k)); });
    for_each<Rule::kPerRow>([&](int k) { opened.row_state[k] = row_state(opened.row)[k]; });
    // To write a mark that is already set would cost memory a second access.
    opened.changed = subwarp_lane() || cell<Marks>(group, kMarks, opened.row)->changed;
    return opened;
  }

  // The whole warp calls it. A rule that sums more than once does so in its subwarp alone.
  HPS_FN void take(Row& opened, i64 id, const Vector& g) const {
    const u32 lanes = Rule::kCountsClicks ? subwarp_mask() : kWholeWarp;
    if (Rule::kCountsClicks && opened.row < 0) return;
    auto sum = [&](auto term) {
      float total = 0.0f;
      for_elements([&](int i, int c) { total += term(g[i], c); });
      return subwarp_sum(total, lanes);
    };
    const float squares = Rule::kUsesMeanSquare ? sum([](float x, int) { return x * x; }) : 0.0f;
    Vector w = {};
    bool finite = true;
    auto compute = [&] {
      const auto update = Update<Rule>::begin(group, group.tables[opened.table], keys, key_counts,
                                              id, kDim, opened.row_state, squares / kDim, sum);
      for_each<Rule::kPerRow>([&](int k) { finite &= within(opened.row_state[k], kFloatMax); });
      for_elements([&](int i, int c) {
        float own[kStates + 1];
        for_each<kStates>([&](int k) { own[k] = opened.states[k][i]; });
        w[i] = update.element(Element::load(opened.stored[i]), g[i], own, c);
        finite &= within(w[i], Element::kMax);
        for_each<kStates>(
            [&](int k) { finite &= within(opened.states[k][i] = own[k], kFloatMax); });
      });
      if constexpr (Rule::kCountsClicks) {
        // The vote also keeps lane 0 from storing the counts before the others have read them.
        if (__all_sync(lanes, finite) && subwarp_lane() == 0) update.commit();
      }
    };
    if (opened.row >= 0) compute();
    // The vote also keeps lane 0 from storing the row's state before the others have used it.
    const bool dropped = __ballot_sync(lanes, !finite) & subwarp_mask();
    if (opened.row < 0) return;
    if (!opened.changed) mark_changed(group, opened.row);
    if (dropped) {
      if (subwarp_lane() == 0) count_dropped(group, opened.table);
      return;
    }

    const u64 noise = rounding_stream(group, keys.list.keys[id], opened.table);
    for_elements(
        [&](int i, int c) { opened.stored[i] = Element::stochastic(w[i], draw(noise, c)); });
    opened.stored.store_streaming(vector(opened.row));
    for_each<kStates>([&](int k) { opened.states[k].store(state(opened.row, k)); });
    if (subwarp_lane() != 0) return;
    for_each<Rule::kPerRow>([&](int k) { row_state(opened.row)[k] = opened.row_state[k]; });
  }
};

// Wider shares, or more state, would spill under a limit on registers.
constexpr int kRowFloats = kLaneFloats * (1 + kStates);
constexpr int kUsualBlocks = kRowFloats > 8 ? 3 : 4;
// With short shares of the gradient and no state for each element, another block repays its spills.
constexpr bool kIsLean = !kStates && sizeof(GradShare<true>) <= 32;
constexpr int kPushBlocks = Rule::kCountsClicks || kRowFloats > 24 ? 1 : kUsualBlocks + kIsLean;

HPS_KERNEL_FITTING(kPushBlocks) push(PushOp op, ReduceScratch scratch) {
  follow();
  const Updater updater = {*op.target.group, op.target, op.key_counts};
  if (!*updater.group.fault.word) reduce_segments(op, scratch, updater);
}

HPS_KERNEL apply(ApplyOp op) {
  const Updater updater = {*op.target.group, op.target, op.key_counts};
  if (op.factor.blocks(updater.group)) return;
  const float factor = op.factor.value();
  const i64 keys = op.target.list.size();
  for_items_by_warp(keys * kLanes, [&](i64 thread) {
    const i64 id = thread / kLanes;
    Vector g;
    g.clear();
    if (id < keys) g.load(op.sums + id * kDim);
    auto row = updater.open(updater.target(id < keys ? (i32)id : kPadding));
    for_elements([&](int i, int) { g[i] *= factor; });
    updater.take(row, id, g);
  });
}
