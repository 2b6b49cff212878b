// Arguments of the operations that sum gradients and update rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
#pragma once

#include "batch_ops.h"
#include "index_ops.h"

namespace heterps {

// The factor that an update's gradients are multiplied by. One that is not finite skips the step.
struct Factor {
  const float* at;  // Absent means 1.

  HPS_FN float value() const { return at ? *at : 1.0f; }
  HPS_FN bool blocks(const TableGroup& group) const {
    return *group.fault.word || !within(value(), kFloatMax);
  }
};

// Counts an applied step for a range of tables, and copies the group's counts to the host's mirror.
struct PublishCountsOp {
  const TableGroup* group;
  i64 first_table;
  i64 tables;
  Factor factor;

  HPS_FN bool covers(const TableGroup& view, i64 table) const {
    const bool within_range = table >= first_table && table < first_table + tables;
    return within_range && !factor.blocks(view) && !view.tables[table].frozen;
  }
  HPS_FN void operator()(i64 i) const {
    if (i == 0) report_counts(*group);
    if (covers(*group, first_table + i)) ++group->table_counts[first_table + i].steps;
  }
};

// Each unique key's counts in one step.
struct KeyCounts {
  const float* sums;  // [key][width]: occurrences, and for a Ctr row show and click too.
  i64 width;
  const i32* starts;  // With no sums, the occurrences are the lengths of these segments.
  i64 samples;        // In the step, on all ranks.

  HPS_FN i64 occurrences(i64 id) const {
    return sums ? (i64)sums[id * width] : starts[id + 1] - starts[id];
  }
  HPS_FN float show(i64 id) const { return sums[id * width + 1]; }
  HPS_FN float click(i64 id) const { return sums[id * width + 2]; }
};

// A segment is summed in pieces of kPiece, and the pieces in a tree of kFanIn children a node.
// Both are counted from the segment's start, so a key's sum depends on its own occurrences alone.
// 32 keeps a piece short enough to balance the load; 16 gives a million occurrences four levels.
constexpr i32 kPiece = 32;
constexpr i32 kFanIn = 16;

// Sums each segment's gradients. `reduce` writes the sums; `push` applies them at once.
struct ReduceOp {
  Located target;
  Segments segments;
  Matrix grad;
  float* sums;

  // `reduce` writes each sum at the target's row, or in order if the target has no rows.
  HPS_FN float* sum_of(i64 id, int dim) const {
    return sums + (target.rows ? target.rows[id] : id) * dim;
  }
};

// What `push` takes. It applies each sum at once, so it leaves `sums` unused.
struct PushOp : ReduceOp {
  KeyCounts key_counts;
};

struct ApplyOp {
  Located target;
  const float* sums;
  Factor factor;
  KeyCounts key_counts;
};

// to[inverse[i]] = from[i], added to what is there for the first *kept keys.
struct AccumulateOp {
  KeyList list;
  const float* from;
  const i32* inverse;
  const i32* kept;  // Absent means none.
  float* to;
};

// The squares of the sums that would be applied. Key i goes to share i % kNormShares, in order.
constexpr i32 kNormShares = 4096;

struct SquaresOp {
  Located target;  // It has rows only where keys may be waiting for one.
  const float* sums;
  double* shares;

  HPS_FN bool counts(i64 id) const {
    if (target.rows && target.rows[id] < 0) return false;
    return !target.group->tables[target.list.tables[id]].frozen;
  }
};

}  // namespace heterps
