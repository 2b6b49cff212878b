// Arguments of the operations on a store's index and rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that Python passes it as a row of words.
#pragma once

#include "index.h"
#include "plan_ops.h"

namespace heterps {

// Keys with their tables. The host knows a bound on their number; the device may know better.
struct KeyList {
  const i64* keys;
  const i32* tables;
  const i32* exact;
  i64 bound;

  HPS_FN i64 size() const { return exact ? *exact : bound; }
};

// Keys with their rows. As an operation: find writes the rows, and insert, given distinct keys,
// creates those that are kMissing.
struct Located {
  const Store* store;
  KeyList list;
  i32* rows;

  HPS_FN void find(const Store& view, i64 i) const {
    const i32 table = list.tables[i];
    rows[i] = table < 0 ? table : find_key(view, list.keys[i], table).row;
  }
  HPS_FN bool wants_row(const Store& view, i64 i) const {
    return rows[i] == kMissing && !view.tables[list.tables[i]].frozen;
  }
};

struct EraseOp {
  const Store* store;
  KeyList list;

  HPS_FN void operator()(i64 i) const {
    if (!*store->fault.word && list.tables[i] >= 0) erase_key(*store, list.keys[i], list.tables[i]);
  }
};

// Copies the live slots into an empty index.
struct RehashOp {
  const Slot* from;
  i64 from_count;
  Slot* to;
  i64 to_count;

  HPS_FN void operator()(i64 i) const {
    const Slot slot = from[i];
    if (slot.tag > 0) place_key(to, to_count, slot.key, slot.tag - 1, slot.row);
  }
};

// Lists one table's keys and rows, in no particular order.
struct ListOp {
  const Store* store;
  i64 table;
  i64* cursor;
  i64* keys;
  i64* rows;

  HPS_FN void operator()(i64 i) const {
    const Slot slot = store->slots[i];
    if (slot.tag != table + 1) return;
    const i64 at = atomic_add(cursor, 1);
    keys[at] = slot.key;
    rows[at] = slot.row;
  }
};

// For each run of slots, the sum and the longest of the probes that find its keys.
constexpr i64 kProbeRun = 256;

struct ProbesOp {
  const Store* store;
  i64* out;  // [run][2]
  i64 runs;

  HPS_FN void operator()(i64 run) const {
    const i64 count = store->slot_count;
    i64 sum = 0, longest = 0;
    for (i64 at = run * kProbeRun; at < least((run + 1) * kProbeRun, count); ++at) {
      const Slot slot = store->slots[at];
      if (slot.tag <= 0) continue;
      const i64 home = home_slot(count, slot.key, slot.tag - 1);
      const i64 length = at - home + (at < home ? count : 0) + 1;
      sum += length;
      longest = length > longest ? length : longest;
    }
    out[2 * run] = sum;
    out[2 * run + 1] = longest;
  }
};

// The factor that an update's gradients are multiplied by. One that is not finite skips the step.
struct Factor {
  const float* at;  // Absent means 1.

  HPS_FN float value() const { return at ? *at : 1.0f; }
  HPS_FN bool blocks(const Store& store) const {
    return *store.fault.word || !within(value(), kFloatMax);
  }
};

// Counts an applied step for a range of tables, and shows the store's counts to the host.
struct SettleOp {
  const Store* store;
  i64 first_table;
  i64 tables;
  Factor factor;

  HPS_FN void operator()(i64 i) const {
    if (i == 0) *store->counts_mirror = *store->counts;
    if (i >= tables || factor.blocks(*store) || store->tables[first_table + i].frozen) return;
    ++store->table_counts[first_table + i].steps;
  }
};

template <class T>
struct Matrix {
  T* data;
  i64 stride;
  i64 aligned;  // Every cell that will be used starts on a multiple of 16 bytes.

  HPS_FN T* at(Cell cell) const { return data + cell.row * stride + cell.column; }
};

// What a key with no row reads: zeros, its initial value, or NaN, which no row holds.
enum Absent : i64 { kZeros, kInitial, kMarked };

// Where each position's vector is.
struct Source {
  Located source;
  const i32* restore;  // From a position to its entry in the source. Absent means the same.
  Absent absent;
  const void* copies;  // Vectors that came from other ranks. Absent means the store's own.

  HPS_FN i32 entry(i32 position) const { return restore ? restore[position] : position; }
  HPS_FN i32 row(i32 entry) const { return entry < 0 ? entry : source.rows[entry]; }
  template <class Stored>
  HPS_FN const Stored* vectors() const {
    return (const Stored*)(copies ? copies : source.store->columns[kVector]);
  }
};

// Sums or averages each bag's rows into its cell of the output.
struct PoolOp : Source {
  Bags bags;
  const Feature* features;  // This store's features only.
  i64 feature_count;
  const float* weights;
  Matrix<float> out;
};

// The gradient of the pooling weights, from each position's row as forward read it.
struct WeightGradOp {
  const i32* tables;
  i64 count;
  Placement placement;
  const float* values;
  Matrix<const float> grad;
  float* out;
};

// Starts each row afresh from the row of `values` that `sources` names.
struct AssignOp {
  Located target;
  const i32* sources;
  const float* values;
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
  Matrix<const float> grad;
  float* sums;

  // `reduce` writes each sum at the target's row, or in order if the target has no rows.
  HPS_FN float* sum_of(i64 id, int dim) const {
    return sums + (target.rows ? target.rows[id] : id) * dim;
  }
};

struct ApplyOp {
  Located target;
  const float* sums;
  Factor factor;
};

// to[restore[i]] = from[i], added to what is there for the first *kept keys.
struct AccumulateOp {
  KeyList list;
  const float* from;
  const i32* restore;
  const i32* kept;  // Absent means none.
  float* to;
};

// The squares of the sums, frozen tables apart. Key i goes to share i % kNormShares, in order.
constexpr i32 kNormShares = 4096;

struct SquaresOp {
  const Store* store;
  KeyList list;
  const float* sums;
  double* shares;
};

}  // namespace heterps
