// What batch_dedup.cu, batch_number.cu and batch_segment.cu share. A run is one key's occurrences
// in one tile of positions.
//
// Tiles make their runs in shared memory, so that a hot key costs global memory once a tile. A
// position's place in its key's segment is then its rank in its run, after the key's earlier runs.
#pragma once

#include "block.cuh"
#include "pieces.cuh"

namespace heterps {

constexpr int kTileBits = 10, kTile = 1 << kTileBits;
constexpr int kPerThread = kTile / kBlock;

// Two numbers in a word, of which the low one is below kTile.
HPS_FN u32 paired(u32 high, u32 low) { return high << kTileBits | low; }
HPS_FN u32 high_of(u32 pair) { return pair >> kTileBits; }
HPS_FN u32 low_of(u32 pair) { return pair % kTile; }

// Each run writes one. The key's head, which is that of the run that came first in time, counts.
// Each half is moved by one access.
struct alignas(32) Head {
  struct alignas(16) Name {
    i64 key;
    i32 table;
    u32 first;  // The key's first position.
  } name;
  struct alignas(16) Segment {
    u64 totals;  // Its runs in the high half, and its occurrences in the low.
    u64 place;   // Its first run writes id + 1 in the high half, and its start in the low.
  } segment;
};
constexpr int kHeadBytes = 32;
static_assert(sizeof(Head) == kHeadBytes, "");

// Run j of tile t is number paired(t, j), in order of first occurrence.
union alignas(8) Run {
  struct {
    i32 head;     // Its complement, if the key is known to have an earlier run.
    u32 arrival;  // paired(how many of the key's runs came before in time, its length - 1)
  } hashed;
  struct {
    i32 start;  // Of its key's segment.
    i32 runs;   // Its key's, if they are few. Else the complement of its place in time among them.
  } numbered;
};
constexpr int kRunBytes = 8;
static_assert(sizeof(Run) == kRunBytes, "");

// A key with more than a few runs.
struct alignas(16) HotKey {
  i32 start, runs;
  u32 first_tile;
};

struct Runs {
  const i32* exact;  // The number of positions, if only the device knows it.
  i64 bound;
  i64 few;
  u32* counters;  // Tickets for tiles, and then the number of hot keys.
  u64* sums;      // See `earlier_tiles` in batch_number.cu.
  u32* set;       // Once the keys are hashed, its halves are `lengths` and `offsets`.
  Head* heads;
  Run* runs;
  i32* tile_runs;
  i32* run_of;  // For each position, paired(its run in the tile, its rank), or its negative table.
  HotKey* hot_keys;

  HPS_FN u32 positions() const { return exact ? *exact : (u32)bound; }
  HPS_FN u32 tiles() const { return max(ceil_div<u32>(positions(), kTile), 1u); }
  // From a key's start on, in order of time: its runs' paired(tile, length - 1),
  HPS_FN u32* lengths() const { return set; }
  // and for a hot key, how many of its occurrences come before each.
  HPS_FN u32* offsets() const { return set + bound; }
};

// Calls body(turn) on a block for as many turns as there are tiles. The compiler would hoist more
// out of a loop than fits in the registers, so the usual case has none.
template <class Body>
HPS_FN void for_tiles(const Runs& runs, Body body) {
  const u32 tiles = runs.tiles();
  if (blockIdx.x >= tiles) return;
  if (tiles <= gridDim.x) return body(blockIdx.x);
  for (u32 turn = blockIdx.x; turn < tiles; turn += gridDim.x) {
    body(turn);
    __syncthreads();  // The next turn writes the same shared memory.
  }
}

}  // namespace heterps
