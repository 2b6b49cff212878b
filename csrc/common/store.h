// What kernels see of a store: the tables of one dim, dtype and rule, with one index and one arena.
// heterps/backend/structs.py packs these structures.
#pragma once

#include "base.h"

namespace heterps {

// Stand-ins for a table number, a distinct key's number or a row number.
constexpr i32 kPadding = -1;  // No key here: reads as zeros, and is not counted in a mean.
constexpr i32 kForeign = -2;  // Another store's key: its output is not ours to write.
constexpr i32 kMissing = -3;  // A key with no row.

// The tag, not the key, says whether a slot is in use, so no key is reserved.
struct alignas(16) Slot {
  i64 key;
  i32 row;
  i32 tag;  // kEmpty, kErased, or the table's number plus one.
};
constexpr i32 kEmpty = 0;
constexpr i32 kErased = -1;

enum Initializer : i32 { kUniform, kNormal };

struct Table {
  u64 seed;
  i64 padding_key;
  i32 has_padding;
  i32 frozen;
  Initializer initializer;
  float init_offset;
  float init_scale;
  float settings[7];  // Laid out as the rule's Settings.
};

struct TableCounts {
  i64 rows;
  i64 steps;
  i64 dropped;
};

struct StoreCounts {
  i64 rows;
  i64 erased;  // Slots tagged kErased. They are reclaimed when the index is rebuilt.
  i64 dropped;
};

// The error word. Writing operations do nothing while it is set; the host polls the mirror.
// It holds a code, then one more than the rank at fault if that is a peer, then the operation.
struct Fault {
  i64* word;
  i64* mirror;
};
constexpr i64 kBadLengths = 1;
constexpr i64 kNoRoom = 2;
constexpr i64 kLate = 4;  // From here on, the ranks can no longer work together.
constexpr i64 kOutOfStep = 5;
constexpr i64 kAborted = 6;
constexpr int kFaultRankShift = 3, kFaultOperationShift = 24;

HPS_FN bool is_fatal(i64 fault) { return fault & kLate; }
HPS_FN i64 fault_rank(i64 fault) { return (fault % (1 << kFaultOperationShift)) >> kFaultRankShift; }

// The first fault stays, unless a fatal one follows one that is not.
HPS_FN void raise_fault(const Fault& fault, i64 code) {
  if (!*fault.word || is_fatal(code) > is_fatal(*fault.word)) *fault.word = *fault.mirror = code;
}

enum Column { kVector, kElementState, kRowState, kColumns };

// Kernels reach this through a pointer, so a captured graph follows it when the store grows.
struct Store {
  Slot* slots;
  i64 slot_count;
  i64 usable_slots;  // Below slot_count, so that every probe ends.
  i64 capacity;
  i32* free_rows;  // The entries from counts->rows up to capacity are the unused row numbers.
  const Table* tables;
  TableCounts* table_counts;
  StoreCounts* counts;
  StoreCounts* counts_mirror;
  Fault fault;
  void* columns[kColumns];
};

template <class T>
HPS_FN T* cells(const Store& store, Column column, i32 row, i64 width) {
  return (T*)store.columns[column] + row * width;
}

}  // namespace heterps
