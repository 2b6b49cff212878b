// Where the rows of a tiered store are: in a frame of the device, a berth in host memory, or on disk.
// A row is in one place only, so no copy of it can be stale. heterps/backend/tiers.py packs these.
#pragma once

#include "store.h"

namespace heterps {

// A place is a frame's number, kFirstBerth plus a berth's, or below kUnborn a record's on disk.
constexpr i32 kFirstBerth = 1 << 30;
constexpr i32 kUnborn = -1;  // The row has its initial value, which is not stored yet.

HPS_FN bool in_frame(i32 place) { return place >= 0 && place < kFirstBerth; }
HPS_FN bool in_berth(i32 place) { return place >= kFirstBerth; }

constexpr i32 kVacant = -1;

// The frames, or the berths.
struct Level {
  i32* tenants;  // Each one's row, or kVacant.
  i32* vacant;   // The entries from *used up to size are the numbers of the vacant ones.
  i64* used;
  i64 size;

  HPS_FN void release(i32 at) const {
    tenants[at] = kVacant;
    vacant[atomic_add(used, -1) - 1] = at;
  }
};

struct TierCounts {
  i64 frames, berths, on_disk;  // In use. The first two are the levels' `used`.
  i64 hand;                     // How many frames the search for victims has looked at.
  i64 frame_hits, berth_hits;
  i64 fetched, written_back;
};

// These columns move. In a berth or on disk they are one record, and each starts on a whole chunk.
constexpr int kMovingColumns = kUsage;
constexpr int kChunkBytes = 16;

struct Tiers {
  Level frames, berths;
  TierCounts* counts;
  i32* states;  // Of the frames; see tier_ops.h.
  char* records;
  i64 record_bytes;
  i64 column_bytes[kMovingColumns];
  const Store* cache;  // Its row numbers are frames. It has the moving columns and marks, and no index.
};

HPS_FN i32& place_of(const Store& store, i32 row) { return *cell<i32>(store, kPlaces, row); }

// For a row that is being erased.
HPS_FN void give_up_place(const Store& store, i32 row) {
  const Tiers& tiers = *store.tiers;
  const i32 place = place_of(store, row);
  place_of(store, row) = kUnborn;
  if (in_frame(place)) tiers.frames.release(place);
  if (in_berth(place)) tiers.berths.release(place - kFirstBerth);
  if (place < kUnborn) atomic_add(&tiers.counts->on_disk, -1);
}

}  // namespace heterps
