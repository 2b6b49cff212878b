// Arguments of the operations that find a batch's bags, unique keys and segments, and their
// per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// A position is a key's place in the batch. Bag b is sample b % batch of feature b / batch.
#pragma once

#include "pack.h"
#include "table_group.h"

namespace heterps {

enum Pooling : i32 { kSum, kMean, kCvm };

struct alignas(16) Feature {
  i32 table;   // Or kForeign.
  i32 column;  // Where its vector starts in the pooled output.
  Pooling pooling;
  i32 source;  // Its place among the batch's features.
};

// What the lengths turned out to be. Only a GPU tells kOneKeyEach apart, to spare some loads.
enum Verdict : i32 { kSound, kUnsound, kOneKeyEach };

// Where each bag's keys are. With no offsets, bag b is the one key at position b.
struct Bags {
  const i32* offsets;  // [count + 1], then a Verdict.
  i64 count;
  i64 batch;

  HPS_FN i32 begin(i64 bag) const { return offsets ? offsets[bag] : (i32)bag; }
  HPS_FN bool bad() const { return offsets && offsets[count + 1] == kUnsound; }
  HPS_FN bool has_one_key_each() const { return !offsets || offsets[count + 1] == kOneKeyEach; }
  HPS_FN i32 feature(i32 bag) const { return (u32)bag / (u32)batch; }
  HPS_FN i32 sample(i32 bag) const { return (u32)bag % (u32)batch; }
};

// Lengths to offsets. If the lengths are bad, it raises the fault and leaves offsets in range.
struct OffsetsOp {
  const void* lengths;
  i64 length_bytes;
  i64 bags;
  i64 batch;
  i64 keys;
  const i64* ends;  // If given, the position at which each feature's keys must end.
  Fault fault;
  i32* offsets;

  // A length out of range becomes one that cannot add up, and is too small to overflow the sum.
  HPS_FN i64 length(i64 bag) const {
    const i64 n = length_bytes == 8 ? ((const i64*)lengths)[bag] : ((const i32*)lengths)[bag];
    return n < 0 || n > keys ? keys + 1 : n;
  }
  HPS_FN bool misplaced(i64 bag, i64 end) const {
    return ends && (bag + 1) % batch == 0 && ends[bag / batch] != end;
  }
};

// Gives each position its table, or kPadding or kForeign, and its bag.
struct ExpandOp {
  const TableGroup* group;
  const i64* keys;
  i64 count;
  Bags bags;
  const Feature* features;
  i32* tables;
  i32* bag_of;  // Absent when there are no offsets.

  HPS_FN i32 table(i64 position, i32 bag) const {
    const i32 table = features[bags.feature(bag)].table;
    return table >= 0 && group->tables[table].pads(keys[position]) ? kPadding : table;
  }
  HPS_FN void write(i64 position, i32 bag) const {
    tables[position] = bags.bad() ? kPadding : table(position, bag);
    if (bag_of) bag_of[position] = bag;
  }
};

// What each bag's sum is divided by: the count of its keys under mean pooling, else 1.
struct DivisorsOp {
  Bags bags;
  const Feature* features;
  const i32* tables;
  float* divisors;

  HPS_FN void operator()(i64 bag) const {
    i32 keys = 0;
    if (features[bags.feature(bag)].pooling == kMean) {
      for (i32 at = bags.begin(bag), end = bags.begin(bag + 1); at < end; ++at) {
        keys += tables[at] != kPadding;
      }
    }
    divisors[bag] = keys ? keys : 1;
  }
};

// Numbers the unique (table, key) pairs in order of first occurrence.
struct DedupOp {
  const i64* keys;
  const i32* tables;  // A negative table passes through to `inverse`. Absent means table 0.
  i64 count;
  i32* inverse;  // The number of each position's unique key. On a GPU it may be absent.
  i64* unique_keys;
  i32* unique_tables;
  i32* first_positions;
  i32* unique_count;
  const i32* exact;  // If given, the true number of positions, and `count` is only a bound.

  HPS_FN i32 table(i64 position) const { return tables ? tables[position] : 0; }
  HPS_FN void keep(i32 id, i32 position) const {
    unique_keys[id] = keys[position];
    unique_tables[id] = table(position);
    first_positions[id] = position;
  }
};

struct alignas(8) Cell {
  i32 row, column;
};

// Where in the output each position went, and with what factor.
struct Placement {
  Bags bags;
  const i32* bag_of;
  const Feature* features;  // Absent for unpooled output, which has a row for each position.
  const float* divisors;    // Absent means 1.

  HPS_FN i32 bag(i32 position) const { return bag_of ? bag_of[position] : position; }
  HPS_FN Cell cell(i32 position) const { return cell(position, features ? bag(position) : 0); }
  HPS_FN Cell cell(i32 position, i32 bag) const {
    if (!features) return {position, 0};
    return {bags.sample(bag), features[bags.feature(bag)].column};
  }
  HPS_FN float divisor(i32 position) const { return divisors ? divisors[bag(position)] : 1.0f; }
};

// A segment is one unique key's occurrences, in order of position.
struct Segments {
  i32* starts;  // [unique + 1]
  Cell* cells;
  float* scales;
  i64 common_scale;  // A float's bits, for all occurrences if there are no scales.

  HPS_FN bool scaled() const { return scales || common_scale != bits_of(1.0f); }
  HPS_FN float scale(i32 at) const { return scales ? scales[at] : float_of((u32)common_scale); }
};

struct SegmentOp {
  const i32* inverse;
  i64 count;
  const i32* unique_count;
  Placement placement;
  const float* weights;
  Segments segments;
  const i32* exact;  // As for DedupOp.

  HPS_FN void write(i32 at, i32 position) const { write(at, position, placement.bag(position)); }
  HPS_FN void write(i32 at, i32 position, i32 bag) const {
    segments.cells[at] = placement.cell(position, bag);
    if (!segments.scales) return;
    segments.scales[at] = (weights ? weights[position] : 1.0f) / placement.divisor(position);
  }
};

enum Dtype : i64 { kOfFloat32, kOfFloat16, kOfBFloat16 };

// An output, or its gradient.
struct Matrix {
  void* data;
  i64 stride;
  i64 aligned;  // Every cell that will be used starts on a multiple of four elements in memory.
  Dtype dtype;

  template <class Element>
  HPS_FN typename Element::Stored* at(Cell cell) const {
    return (typename Element::Stored*)data + cell.row * stride + cell.column;
  }
  // Calls body(an Element). A GPU's kernels are compiled for one, and mostly have no need of it.
  template <class Body>
  HPS_FN void with_element(Body body) const {
    if (dtype == kOfFloat32) return body(Float32());
    dtype == kOfFloat16 ? body(Float16()) : body(BFloat16());
  }
};

}  // namespace heterps
