// Arguments of the operations that read rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
#pragma once

#include "batch_ops.h"
#include "index_ops.h"

namespace heterps {

// Finds keys and copies their vectors in one pass, for a caller whose arrays are in host memory.
struct LookUpOp {
  const TableGroup* group;
  KeyList list;
  float* values;  // Where a key has no row, the unknown key's vector, or else zeros.
  bool* found;

  HPS_FN i32 row_for_missing(i64 key, i32 table) const {
    const Table& config = group->tables[table];
    if (!config.has_unknown || config.pads(key)) return kMissing;
    return find_key(*group, config.unknown_key, table).row;
  }
};

// What a key with no row reads: zeros, its initial value, or NaN, which no row holds.
enum Absent : i64 { kZeros, kInitial, kMarked };

// Where each position's vector is.
struct Source {
  Located located;
  const i32* inverse;  // From a position to its entry in `located`. Absent means the same.
  Absent absent;
  const void* copies;  // Vectors that came from other ranks. Absent means the group's own.

  HPS_FN i32 entry(i32 position) const { return inverse ? inverse[position] : position; }
  HPS_FN i32 row(i32 entry) const { return entry < 0 ? entry : located.rows[entry]; }
  template <class Stored>
  HPS_FN const Stored* vectors() const {
    constexpr Column kRead = sizeof(Stored) == sizeof(double) ? kClicks : kVector;
    return (const Stored*)(copies ? copies : located.group->columns[kRead]);
  }
};

// Puts its table's unknown key in the place of each key that has no row and is to get none. The
// source says which have one. If it has copies, each is one float: 1 for a row, and else 0.
struct RedirectOp : Source {
  const i64* keys;
  const i32* tables;
  i64 count;
  i64 creates;  // Whether the lookup makes the rows that need no admission.
  i64* redirected;
  // If given, each unique key's occurrences if it has been replaced, and else 0.
  float* occurrences;
  const i32* first_positions;
  const i32* starts;

  HPS_FN void operator()(i64 at) const {
    const i64 key = redirected[at] = keys[at];
    if (tables[at] < 0) return;
    const Table& table = located.group->tables[tables[at]];
    const i32 id = entry((i32)at), found = row(id);
    const bool has_row = found >= 0 && (!copies || ((const float*)copies)[found] > 0.5f);
    const bool gets_row = creates && !table.frozen && table.admit_after == 1;
    const bool replaced = !has_row && !gets_row && key != table.unknown_key;
    if (replaced) redirected[at] = table.unknown_key;
    if (!occurrences || first_positions[id] != at) return;
    occurrences[id] = replaced ? (float)(starts[id + 1] - starts[id]) : 0.0f;
  }
};

// Sums or averages each bag's rows into its cell of the output.
struct PoolOp : Source {
  Bags bags;
  const Feature* features;  // This group's features only.
  i64 feature_count;
  const float* weights;
  Matrix out;
  const float* click_copies;  // [row][2], if the vectors are copies.

  // CVM's two columns, which come before the feature's own.
  HPS_FN void pool_clicks(const Feature& feature, i32 sample) const {
    if (feature.pooling != kCvm) return;
    const i64 bag = feature.source * bags.batch + sample;
    Clicks sum = {0, 0};
    for (i32 at = bags.begin(bag), end = bags.begin(bag + 1); at < end; ++at) {
      const i64 found = row(entry(at));
      if (found < 0) continue;
      const Clicks clicks = copies ? Clicks{click_copies[2 * found], click_copies[2 * found + 1]}
                                   : *cell<Clicks>(*located.group, kClicks, found);
      sum = {sum.show + clicks.show, sum.click + clicks.click};
    }
    const float shows = log1pf((float)sum.show), rate = log1pf((float)sum.click) - shows;
    out.with_element([&](auto element) {
      using Output = decltype(element);
      auto* to = out.at<Output>({sample, feature.column - 2});
      to[0] = cast_to<Output>(shows), to[1] = cast_to<Output>(rate);
    });
  }
};

// The gradient of the pooling weights, from each position's row as forward read it.
struct WeightGradOp {
  const i32* tables;
  i64 count;
  Placement placement;
  const float* values;
  Matrix grad;  // Of float32.
  float* out;
};

}  // namespace heterps
