// Arguments of the operations that bring rows into device slots, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// `assign_slots` finds a device slot for each row that lacks one, `swap` moves the rows, and
// `init_rows` writes the uninitialized ones. A victim takes the host slot of the row that takes its
// device slot. So both cross the bus at once, and one address is translated for the two.
#pragma once

#include "index_ops.h"

namespace heterps {

// Victims are chosen by a CLOCK policy. A device slot's state holds the clock of its last use, a
// pin, and its heat, which is a 3-bit counter that each lookup raises.
constexpr i32 kHottest = 7, kCold = 1, kPinned = 8, kClockShift = 4, kClockMask = (1 << 26) - 1;

// A slot's heat is lowered in one of this many laps of the hand. Lowering it in every lap is much
// like LRU, which under a power law misses a tenth more rows.
constexpr i64 kCoolingLaps = 8;

// After this many consecutive slots with no victim among them, the search raises by one the heat
// that a victim may have.
constexpr i64 kSlotsPerDegree = 1024;

enum Use : i64 {
  kLookup,  // Counted, and warms the row.
  kAgain,   // Neither.
  kAhead,   // A lookup will follow, and leave the row as if that had fetched it.
  kPass,    // Pins the row.
  kSoon,    // A pass will follow.
};

// Which rows are brought to the device. The others, and those on disk, get kMissing as their slot.
enum Reach : i64 { kDeviceOnly, kHostToo, kUninitializedToo };

// What `assign_slots` finds, for the operations after it. Uninitialized rows come first among the
// misses, and so take the free device slots first. Host slots are then either taken or freed, and
// never both.
struct MoveCounts {
  i32 misses, uninitialized;
  i32 device, host;  // The slots in use before it.
};

// For each miss: its item, its device slot, the host slot that it leaves, the victim, and the host
// slot that the victim goes to. The last three may be kFree.
struct Moves {
  i32 *items, *slots, *from, *victims, *to;
};

struct AssignSlotsOp {
  const TableGroup* group;
  const i32* rows;  // No row repeats. A negative one passes through to `slots`.
  const i32* exact;
  i64 bound;
  i32* slots;
  Use use;
  Reach reach;
  i64 clock;
  i64 kept;  // No slot is taken that was used in this many of the latest clocks,
  i64 pins;  // nor one that has this bit.
  MoveCounts* move_counts;
  Moves moves;

  HPS_FN i64 size() const { return exact ? *exact : bound; }

  HPS_FN bool reaches(i32 place) const {
    return on_host(place) ? reach >= kHostToo
                          : place == kUninitialized && reach == kUninitializedToo;
  }
  HPS_FN i32 used(i32 state) const {
    i32 heat = state & kHottest;
    if (use == kLookup) heat = least(heat + 1, kHottest);
    if (use == kPass) heat = kCold;
    if (use == kSoon) heat = kHottest;
    return (i32)clock << kClockShift | (use == kPass ? kPinned : state & kPinned) | heat;
  }
  HPS_FN i32 arrived() const { return used(use == kAgain ? kCold : 0); }

  // Returns the row's place, or kUninitialized - 1 if there is no row.
  HPS_FN i32 touch(const Tiers& tiers, i64 i) const {
    const i32 row = rows[i], place = row < 0 ? kUninitialized - 1 : place_of(*group, row);
    if (on_device(place)) tiers.states[place] = used(tiers.states[place]);
    slots[i] = row < 0 ? row : on_device(place) ? place : kMissing;
    return place;
  }

  HPS_FN static i32 free_slots(const Tiers& tiers, const MoveCounts& moving) {
    return (i32)tiers.device.size - moving.device;
  }

  // Records item i as miss j. A free device slot is claimed here, before any search for victims can
  // meet it.
  HPS_FN void list_miss(const Tiers& tiers, const MoveCounts& moving, i32 j, i32 i) const {
    moves.items[j] = i;
    if (j >= free_slots(tiers, moving)) return;
    tiers.states[moves.slots[j] = tiers.device.free[moving.device + j]] = arrived();
  }

  // Whether the slot that the hand has reached at `tick` may be taken. If its heat is too high for
  // that, the heat may be lowered.
  HPS_FN bool yields(const Tiers& tiers, i64 tick, i32 slot, i32 state, i64 in_vain) const {
    if (state & pins || ((clock - (state >> kClockShift)) & kClockMask) < kept) return false;
    if ((state & kHottest) <= kCold + in_vain / kSlotsPerDegree) return true;
    if ((tick / tiers.device.size + slot) % kCoolingLaps == 0) {
      atomic_cas(tiers.states + slot, state, state - 1);
    }
    return false;
  }

  // Does the bookkeeping of miss j. `swap` then moves the rows, and records which row each host
  // slot holds.
  HPS_FN void assign(const Tiers& tiers, const MoveCounts& moving, i32 j, i32 slot) const {
    const i32 item = moves.items[j], row = rows[item], free = free_slots(tiers, moving);
    const i32 from = j < moving.uninitialized ? kFree : place_of(*group, row) - kFirstHostSlot;
    Marks& marks = *cell<Marks>(*tiers.cache, kMarks, slot);
    i32 victim = kFree, to = kFree;
    if (j >= free) {
      victim = tiers.device.rows[slot];
      to = from == kFree ? tiers.host.free[moving.host + j - free] : from;
      place_of(*group, victim) = kFirstHostSlot + to;
      if (marks.changed) mark_changed(*group, victim);
    } else if (from != kFree) {
      tiers.host.free[moving.host - 1 - (j - moving.uninitialized)] = from;
    }
    marks.changed = false;
    tiers.device.rows[slot] = row;
    place_of(*group, row) = slots[item] = moves.slots[j] = slot;
    moves.from[j] = from, moves.victims[j] = victim, moves.to[j] = to;
  }

  HPS_FN void update_counts(const Tiers& tiers, const MoveCounts& moving) const {
    const i32 taken = least(moving.misses, free_slots(tiers, moving));
    const i32 fetched = moving.misses - moving.uninitialized, victims = moving.misses - taken;
    TierCounts& counts = *tiers.counts;
    counts.device += taken, counts.host += victims - fetched;
    counts.fetched += fetched, counts.written_back += victims;
    if (use == kLookup) counts.host_hits += fetched;
  }
};

// Copies each device slot to the host slot `to`, and the host slot `from` to it. `items` is not
// read.
struct SwapOp {
  const Tiers* tiers;
  Moves moves;
  const i32* exact;
  i64 bound;

  HPS_FN i64 size() const { return exact ? *exact : bound; }
  HPS_FN void record_row(const Tiers& view, i64 j) const {
    const i32 host_slot = moves.to[j] == kFree ? moves.from[j] : moves.to[j];
    if (host_slot != kFree) view.host.rows[host_slot] = moves.victims[j];
  }
};

// Gives rows their initial values: those of the first *exact items, or else of all.
struct InitRowsOp {
  Located target;
  const i32* items;
  const i32* exact;

  HPS_FN i64 size() const { return items ? *exact : target.list.size(); }
  HPS_FN i64 item(i64 j) const { return items ? items[j] : j; }
};

// An update marks the device slot as changed. This passes each slot's mark on to its row.
struct PassMarksOp {
  const TableGroup* group;
  i64 slots;

  HPS_FN void operator()(i64 slot) const {
    Marks& marks = *cell<Marks>(*group->tiers->cache, kMarks, slot);
    if (!marks.changed) return;
    marks.changed = false;
    const i32 row = group->tiers->device.rows[slot];
    if (row != kFree) mark_changed(*group, row);
  }
};

}  // namespace heterps
