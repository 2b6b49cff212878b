// What kernels see of a table group: the tables of one dim, dtype and rule, which share one index
// and one arena. heterps/backend/structs.py reads these structures from the headers.
#pragma once

#include "base.h"

namespace heterps {

constexpr int kMaxDim = 4096;  // The most elements that a row's vector may have.

// Special values of a table's number, a unique key's number or a row's number.
constexpr i32 kPadding = -1;  // No key here: reads as zeros, and is not counted in a mean.
constexpr i32 kForeign = -2;  // Another group's key: its output is not ours to write.
constexpr i32 kMissing = -3;  // A key with no row.

// The tag, not the key, says whether a slot is in use, so no key is reserved.
struct alignas(16) Slot {
  i64 key;
  i32 row;
  i32 tag;  // The table's number plus one, kEmpty, kErased, or a removed_tag.
};
constexpr i32 kEmpty = 0;
constexpr i32 kErased = -1;
constexpr i32 kFilling = 0x7FFFFFFF;  // Within a kernel, from a slot's claim to its key's store.

// An erased slot whose key some checkpoint holds. It records that until the host lists it.
HPS_FN i32 removed_tag(i32 table) { return -2 - table; }

enum Initializer : i32 { kUniform, kNormal };

struct Table {
  u64 seed;
  i64 padding_key;
  i64 max_rows;   // This shard's share.
  i32 ttl_steps;  // 0 for none.
  i32 admit_after;
  i32 by_count;  // Eviction takes the least often used rows, not the least recently used.
  i32 has_padding;
  i32 frozen;
  Initializer initializer;
  float init_offset;
  float init_scale;
  float settings[18];  // Laid out as the rule's Settings.
  i64 unknown_key;
  i32 has_unknown;

  HPS_FN bool pads(i64 key) const { return has_padding && key == padding_key; }
  // Where there is an unknown key, it has taken the place of the keys that must wait.
  HPS_FN bool creates_on_pull() const { return !frozen && (admit_after == 1 || has_unknown); }
};

struct TableCounts {
  i64 rows;
  i64 steps;
  i64 dropped;
  i64 evicted;
};

struct GroupCounts {
  i64 rows;
  i64 erased;  // Slots. They are reclaimed when the index is rebuilt.
  i64 dropped;
  i64 shortage;  // A fault of admission, until the step is over.
};

// What the host reads. It may see words of two reports, so each must be a bound by itself.
struct CountsMirror {
  i64 rows;
  i64 used_slots;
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
constexpr i64 kOverflow = 3;  // Of an all-to-all call in a graph.
constexpr i64 kNothingToDraw = 4;
constexpr i64 kLate = 8;  // From here on, the ranks can no longer work together.
constexpr i64 kOutOfStep = 9;
constexpr i64 kAborted = 10;
constexpr int kFaultRankShift = 4, kFaultOperationShift = 24;

HPS_FN bool is_fatal(i64 fault) { return fault & kLate; }
HPS_FN i64 fault_rank(i64 fault) {
  return (fault % (1 << kFaultOperationShift)) >> kFaultRankShift;
}

// The first fault stays, unless a fatal one follows one that is not.
HPS_FN void raise_fault(const Fault& fault, i64 code) {
  if (!*fault.word || is_fatal(code) > is_fatal(*fault.word)) *fault.word = *fault.mirror = code;
}

// A group has only the columns that its rule and its policies need.
enum Column {
  kVector, kElementState, kRowState, kClicks, kUsage,
  // Those below are not saved. Eviction uses the middle four, which come with kUsage. Tiers use
  // kPlaces.
  kMarks, kKeys, kOwners, kOwnerSummary, kCandidates, kPlaces, kColumns
};

struct alignas(16) Clicks {
  double show, click;
};

struct alignas(8) Usage {
  u32 step;  // Of the row's last update, or else the last before it was made. It may wrap.
  i32 count;
};

struct alignas(2) Marks {
  bool changed;  // Since the checkpoint that the next delta will start from.
  bool saved;    // Some checkpoint holds the row.
};

// The table's number plus one, or 0 for a row that is free or pinned.
using Owner = u8;

struct Tiers;

// Kernels reach this through a pointer, so a captured graph follows it when the group grows.
struct TableGroup {
  Slot* slots;
  i64 slot_count;
  i64 usable_slots;  // Below slot_count, so that every probe ends.
  i64 capacity;
  i32* free_rows;  // The entries from counts->rows up to capacity are the unused row numbers.
  const Table* tables;
  TableCounts* table_counts;
  GroupCounts* counts;
  CountsMirror* counts_mirror;
  Fault fault;
  const Tiers* tiers;  // If it has any, they hold the columns before kUsage.
  void* columns[kColumns];
};

template <class T>
HPS_FN T* cells(const TableGroup& group, Column column, i32 row, i64 width) {
  return (T*)group.columns[column] + row * width;
}

template <class T>
HPS_FN T* cell(const TableGroup& group, Column column, i64 row) {
  return (T*)group.columns[column] + row;
}

// A table's bitmap of the spans of kSpanRows rows in which it may own any, so that eviction reads
// only those spans' owners. Eviction clears a bit when it finds none. Neighbouring spans are in
// neighbouring words, which spreads a run of rows over many threads.
constexpr int kSpanRows = 32, kSummaryWordRows = 32 * kSpanRows;

struct OwnerSummary {
  u32 word_count;
  u32* words;

  HPS_FN OwnerSummary(const TableGroup& group, i32 table)
      : word_count((u32)ceil_div<i64>(group.capacity, kSummaryWordRows)),
        words(cells<u32>(group, kOwnerSummary, table, word_count)) {}

  HPS_FN u32 span(u32 word, int bit) const { return bit * word_count + word; }
  HPS_FN u32* word_of(u32 span) const { return words + span % word_count; }
  HPS_FN u32 bit_of(u32 span) const { return 1u << span / word_count; }
};

HPS_FN void set_owner(const TableGroup& group, i32 row, i32 table) {
  const OwnerSummary summary(group, table);
  *cell<Owner>(group, kOwners, row) = (Owner)(table + 1);
  atomic_set_bits(summary.word_of(row / kSpanRows), summary.bit_of(row / kSpanRows));
}

HPS_FN void mark_changed(const TableGroup& group, i32 row) {
  cell<Marks>(group, kMarks, row)->changed = true;
}

HPS_FN void clear_usage(const TableGroup& group, i32 table, i32 row) {
  *cell<Usage>(group, kUsage, row) = {(u32)group.table_counts[table].steps, 0};
}

HPS_FN void report_counts(const TableGroup& group) {
  const GroupCounts counts = *group.counts;
  *group.counts_mirror = {counts.rows, counts.rows + counts.erased, counts.dropped};
}

}  // namespace heterps
