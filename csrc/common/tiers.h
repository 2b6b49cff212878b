// Where the rows of a tiered table group are: in a device slot, in a host slot, or on disk. A row
// is in one place only, so no copy of it can be stale.
#pragma once

#include "table_group.h"

namespace heterps {

// A place is a device slot's number, or kFirstHostSlot plus a host slot's number. A place below
// kUninitialized names a record on disk.
constexpr i32 kFirstHostSlot = 1 << 30;
constexpr i32 kUninitialized = -1;  // The row has its initial value, which is not stored yet.

HPS_FN bool on_device(i32 place) { return place >= 0 && place < kFirstHostSlot; }
HPS_FN bool on_host(i32 place) { return place >= kFirstHostSlot; }

constexpr i32 kFree = -1;

// The slots of one tier: the device's or the host's.
struct SlotPool {
  i32* rows;  // The row in each slot, or kFree.
  i32* free;  // The entries from *used up to size are the numbers of the free slots.
  i64* used;
  i64 size;

  HPS_FN void release(i32 at) const {
    rows[at] = kFree;
    free[atomic_add(used, -1) - 1] = at;
  }
};

struct TierCounts {
  i64 device, host, on_disk;  // Slots and records in use. The first two are the pools' `used`.
  i64 hand;                   // How many device slots the search for victims has looked at.
  i64 device_hits, host_hits;
  i64 fetched, written_back;
};

// These columns move between tiers. In a host slot or on disk they form one record, in which each
// starts on a whole chunk.
constexpr int kMovingColumns = kUsage;
constexpr int kChunkBytes = 16;

struct Tiers {
  SlotPool device, host;
  TierCounts* counts;
  i32* states;  // One for each device slot; see tier_ops.h.
  char* records;
  i64 record_bytes;
  i64 column_bytes[kMovingColumns];
  // The device slots, as a group whose row numbers are slots. It has the moving columns and the
  // marks, and no index.
  const TableGroup* cache;
};

HPS_FN i32& place_of(const TableGroup& group, i32 row) { return *cell<i32>(group, kPlaces, row); }

// For a row that is being erased.
HPS_FN void give_up_place(const TableGroup& group, i32 row) {
  const Tiers& tiers = *group.tiers;
  const i32 place = place_of(group, row);
  place_of(group, row) = kUninitialized;
  if (on_device(place)) tiers.device.release(place);
  if (on_host(place)) tiers.host.release(place - kFirstHostSlot);
  if (place < kUninitialized) atomic_add(&tiers.counts->on_disk, -1);
}

}  // namespace heterps
