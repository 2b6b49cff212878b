// What happens to one row: its initial value, its rule's settings, its rounding noise.
#pragma once

#include "element.h"
#include "hash.h"
#include "rules.h"
#include "store.h"

namespace heterps {

HPS_FN float unit_interval(u64 bits) { return (float)(u32)(bits & 0xFFFFFFu) * 0x1p-24f; }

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
HPS_FN float unborn_value(const Table& table, u64 stream, int column) {
  return Element::load(Element::nearest(initial_value(table, stream, column)));
}

template <class Rule>
HPS_FN const typename Rule::Settings& settings_of(const Table& table) {
  static_assert(sizeof(typename Rule::Settings) <= sizeof(table.settings), "too many settings");
  return *(const typename Rule::Settings*)table.settings;
}

// Starts a row afresh from value(column). Lane `lane` of `lanes` does its share of the columns.
template <class Element, class Rule, class Value>
HPS_FN void reset_row(const Store& store, i32 table, i32 row, int dim, int lane, int lanes,
                      Value value) {
  auto* vector = cells<typename Element::Stored>(store, kVector, row, dim);
  for (int c = lane; c < dim; c += lanes) vector[c] = Element::nearest(value(c));
  const float start = Rule::initial_state(settings_of<Rule>(store.tables[table]));
  float* state = cells<float>(store, kElementState, row, Rule::kPerElement * dim);
  for (int c = lane; c < Rule::kPerElement * dim; c += lanes) state[c] = start;
  state = cells<float>(store, kRowState, row, Rule::kPerRow);
  for (int c = lane; c < Rule::kPerRow; c += lanes) state[c] = start;
}

template <class Element, class Rule>
HPS_FN void create_row(const Store& store, i64 key, i32 table, i32 row, int dim, int lane,
                       int lanes) {
  const Table& config = store.tables[table];
  const u64 stream = key_stream(config.seed, key);
  reset_row<Element, Rule>(store, table, row, dim, lane, lanes,
                           [&](int column) { return initial_value(config, stream, column); });
}

// Draws from this stream, by column, round the row in the current step.
HPS_FN u64 rounding_stream(const Store& store, i64 key, i32 table) {
  return draw(~key_stream(store.tables[table].seed, key), store.table_counts[table].steps);
}

HPS_FN void count_dropped(const Store& store, i32 table) {
  atomic_add(&store.table_counts[table].dropped, 1);
  atomic_add(&store.counts->dropped, 1);
}

}  // namespace heterps
