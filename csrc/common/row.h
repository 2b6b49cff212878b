// What happens to one row: its initial value, its rule's settings, its rounding noise.
#pragma once

#include "ctr.h"
#include "element.h"
#include "push_ops.h"

namespace heterps {

// `stream` is key_stream(table.seed, key). Both backends compile without fused multiply-add, so
// the uniform case gives the same bits on each.
HPS_FN float initial_value(const Table& table, u64 stream, int column) {
  const u64 bits = draw(stream, column);
  float x = unit_interval(bits >> 40);
  if (table.initializer == kNormal) {  // Box and Muller's transform.
    x = sqrtf(-2.0f * logf(1.0f - x)) * cosf(6.2831853f * unit_interval(bits));
  }
  return table.init_offset + table.init_scale * x;
}

// What a key with no row would read if it were given one.
template <class Element>
HPS_FN float rounded_initial_value(const Table& table, u64 stream, int column) {
  return Element::load(Element::nearest(initial_value(table, stream, column)));
}

template <class Rule>
HPS_FN const typename Rule::Settings& settings_of(const Table& table) {
  static_assert(sizeof(typename Rule::Settings) <= sizeof(table.settings), "too many settings");
  return *(const typename Rule::Settings*)table.settings;
}

// These start a row afresh. Lane `lane` of `lanes` does its share of the columns. A group with
// tiers holds only the marks and usage, and the other columns are started in the row's device slot.
template <class Element, class Value>
HPS_FN void reset_vector(const TableGroup& group, i32 row, int dim, int lane, int lanes,
                         Value value) {
  if (group.tiers) return;
  auto* vector = cells<typename Element::Stored>(group, kVector, row, dim);
  for (int c = lane; c < dim; c += lanes) vector[c] = Element::nearest(value(c));
}

template <class Rule>
HPS_FN void reset_state(const TableGroup& group, i32 table, i32 row, int dim, int lane, int lanes,
                        bool assigned) {
  if (group.tiers) return;
  const auto& settings = settings_of<Rule>(group.tables[table]);
  const float start = Rule::initial_state(settings);
  float* state = cells<float>(group, kElementState, row, Rule::kPerElement * dim);
  for (int c = lane; c < Rule::kPerElement * dim; c += lanes) state[c] = start;
  state = cells<float>(group, kRowState, row, Rule::kPerRow);
  for (int c = lane; c < Rule::kPerRow; c += lanes) {
    if constexpr (Rule::kCountsClicks) state[c] = Rule::initial_row_state(settings, c, assigned);
    else state[c] = start;
  }
  if (Rule::kCountsClicks && lane == 0) *cell<Clicks>(group, kClicks, row) = {0, 0};
}

// All of an assignment but the vector.
template <class Rule>
HPS_FN void note_assignment(const TableGroup& group, i32 table, i32 row, int dim, int lane,
                            int lanes) {
  reset_state<Rule>(group, table, row, dim, lane, lanes, true);
  if (lane != 0) return;
  mark_changed(group, row);
  if (group.columns[kUsage]) clear_usage(group, table, row);
}

template <class Element, class Rule>
HPS_FN void assign_row(const TableGroup& group, i32 table, i32 row, const float* values, int dim,
                       int lane, int lanes) {
  reset_vector<Element>(group, row, dim, lane, lanes, [&](int column) { return values[column]; });
  note_assignment<Rule>(group, table, row, dim, lane, lanes);
}

template <class Element, class Rule>
HPS_FN void create_row(const TableGroup& group, i64 key, i32 table, i32 row, int dim, int lane,
                       int lanes) {
  const Table& config = group.tables[table];
  const u64 stream = key_stream(config.seed, key);
  reset_vector<Element>(group, row, dim, lane, lanes,
                        [&](int column) { return initial_value(config, stream, column); });
  reset_state<Rule>(group, table, row, dim, lane, lanes, false);
}

// One row's update, whichever kind of rule it has.
template <class Rule>
struct Update {
  Rule rule;

  static HPS_FN bool is_void(const KeyCounts& key_counts, i64 id) {
    return Rule::kCountsClicks && key_counts.show(id) == 0.0f;
  }

  // sum(term) adds up term(gradient, column) over the row.
  template <class Sum>
  static HPS_FN Update begin(const TableGroup& group, const Table& table, const Located& target,
                             const KeyCounts& key_counts, i64 id, int dim, float* row_state,
                             float mean_square, Sum sum) {
    if constexpr (Rule::kCountsClicks) {
      const Visit visit = {cell<Clicks>(group, kClicks, target.rows[id]), key_counts.show(id),
                           key_counts.click(id), (float)key_counts.samples, dim - 1,
                           key_stream(table.seed, target.list.keys[id])};
      return {Rule(settings_of<Rule>(table), row_state, visit, sum)};
    } else {
      return {Rule(settings_of<Rule>(table), row_state, mean_square)};
    }
  }

  HPS_FN float element(float w, float g, float* state, int column) const {
    if constexpr (Rule::kCountsClicks) return rule.update(w, g, state, column);
    else return rule.update(w, g, state);
  }

  HPS_FN void commit() const {
    if constexpr (Rule::kCountsClicks) rule.commit();
  }
};

// Draws from this stream, by column, round the row in the current step.
HPS_FN u64 rounding_stream(const TableGroup& group, i64 key, i32 table) {
  return draw(~key_stream(group.tables[table].seed, key), group.table_counts[table].steps);
}

HPS_FN void count_dropped(const TableGroup& group, i32 table) {
  atomic_add(&group.table_counts[table].dropped, 1);
  atomic_add(&group.counts->dropped, 1);
}

}  // namespace heterps
