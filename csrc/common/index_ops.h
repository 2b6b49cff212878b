// Arguments of the operations on a table group's index and rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
#pragma once

#include "index.h"

namespace heterps {

// Keys with their tables. The host knows a bound on their number; the device may know better.
struct KeyList {
  const i64* keys;
  const i32* tables;
  const i32* exact;
  i64 bound;

  HPS_FN i64 size() const { return exact ? *exact : bound; }
};

// Keys with their rows. It is also the argument of three operations. `find` writes the rows.
// `insert`, given unique keys, creates the rows that are kMissing. `claim` is `insert` for a caller
// that will write every column itself.
struct Located {
  const TableGroup* group;
  KeyList list;
  i32* rows;

  HPS_FN bool wants_row(const TableGroup& view, i64 i) const {
    return rows[i] == kMissing && !view.tables[list.tables[i]].frozen;
  }
};

struct EraseOp {
  const TableGroup* group;
  KeyList list;
  i64 recorded;  // Whether the next delta is to tell of it.

  HPS_FN Found find(i64 i) const {
    if (*group->fault.word || list.tables[i] < 0) return {};
    return find_key(*group, list.keys[i], list.tables[i]);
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

// To list a removal also turns its slot into a plainly erased one.
enum Listing : i64 { kEveryRow, kChangedRows, kRemovals };

// Lists the keys in a range of slots, with their tables and rows, in no particular order.
struct ListOp {
  const TableGroup* group;
  i64 begin;
  i64 end;
  Listing listing;
  i64 only_table;  // Negative for all.
  i64* cursor;
  i64* keys;
  i32* tables;
  i32* rows;

  HPS_FN i32 table_of(const Slot& slot) const {
    return listing == kRemovals ? removed_tag(slot.tag) : slot.tag - 1;  // It is its own inverse.
  }
  HPS_FN bool is_of_tables(const Slot& slot) const {
    const i32 table = table_of(slot);
    return (table >= 0) & ((only_table < 0) | (table == only_table));
  }
  HPS_FN bool has_changed(const Slot& slot) const {
    return cell<Marks>(*group, kMarks, slot.row)->changed;
  }
  HPS_FN bool wants(const Slot& slot) const {
    return is_of_tables(slot) && (listing != kChangedRows || has_changed(slot));
  }
  HPS_FN void take(Slot& slot, i64 at) const {
    keys[at] = slot.key;
    tables[at] = table_of(slot);
    rows[at] = slot.row;
    if (listing == kRemovals) slot.tag = kErased;
  }
};

// For each run of slots, the sum and the longest of the probes that find its keys.
constexpr i64 kProbeRun = 256;

struct ProbesOp {
  const TableGroup* group;
  i64* out;  // [run][2]
  i64 runs;

  HPS_FN void operator()(i64 run) const {
    const i64 count = group->slot_count;
    i64 sum = 0, longest = 0;
    for (i64 at = run * kProbeRun; at < least((run + 1) * kProbeRun, count); ++at) {
      const Slot slot = group->slots[at];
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

// Starts each row afresh from the row of `values` that `sources` names.
struct AssignOp {
  Located target;
  const i32* sources;
  const float* values;
};

}  // namespace heterps
