// Arguments of the operations that bring rows into frames, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that Python passes it as a row of words.
//
// `seat` finds a frame for each row that lacks one, `swap` moves the rows, and `bear` starts the
// unborn ones. A victim takes the berth of the row that takes its frame. So both cross the bus at
// once, and one address is translated for the two.
#pragma once

#include "store_ops.h"

namespace heterps {

// A frame's state is the clock of its last use, a pin, and a heat that each lookup raises.
constexpr i32 kHottest = 7, kCold = 1, kPinned = 8, kClockShift = 4, kClockMask = (1 << 26) - 1;

// A frame cools in one lap of the hand in this many. Cooling in each is much like LRU, which under
// a power law misses a tenth more rows.
constexpr i64 kCoolingLaps = 8;

// After this many frames in a row with no victim among them, the search takes a warmer one.
constexpr i64 kFramesADegree = 1024;

enum Use : i64 {
  kLookup,  // Counted, and warms the row.
  kAgain,   // Neither.
  kAhead,   // A lookup will follow, and leave the row as if that had fetched it.
  kPass,    // Pins the row.
  kSoon,    // A pass will follow.
};

// Which rows are brought. The others, and those on disk, are left with kMissing for a frame.
enum Reach : i64 { kFramesOnly, kBerthsToo, kUnbornToo };

// What `seat` finds, for the operations after it. The unborn come first among the misses, and so
// take the vacant frames first. Berths are then either taken or freed, and never both.
struct Turn {
  i32 misses, unborn;
  i32 frames, berths;  // In use before it.
};

// For each miss: its item, its frame, the berth that it leaves, and the victim with its berth.
// The last three may be kVacant.
struct Moves {
  i32 *items, *frames, *from, *victims, *to;
};

struct SeatOp {
  const Store* store;
  const i32* rows;  // Distinct. A negative one passes through to `frames`.
  const i32* exact;
  i64 bound;
  i32* frames;
  Use use;
  Reach reach;
  i64 clock;
  i64 kept;  // No frame is taken that was used in this many of the latest clocks,
  i64 pins;  // nor one that has this bit.
  Turn* turn;
  Moves moves;

  HPS_FN i64 size() const { return exact ? *exact : bound; }

  HPS_FN bool reaches(i32 place) const {
    return in_berth(place) ? reach >= kBerthsToo : place == kUnborn && reach == kUnbornToo;
  }
  HPS_FN i32 used(i32 state) const {
    i32 heat = state & kHottest;
    if (use == kLookup) heat = least(heat + 1, kHottest);
    if (use == kPass) heat = kCold;
    if (use == kSoon) heat = kHottest;
    return (i32)clock << kClockShift | (use == kPass ? kPinned : state & kPinned) | heat;
  }
  HPS_FN i32 arrived() const { return used(use == kAgain ? kCold : 0); }

  // Returns the row's place, or kUnborn - 1 if there is no row.
  HPS_FN i32 touch(const Tiers& tiers, i64 i) const {
    const i32 row = rows[i], place = row < 0 ? kUnborn - 1 : place_of(*store, row);
    if (in_frame(place)) tiers.states[place] = used(tiers.states[place]);
    frames[i] = row < 0 ? row : in_frame(place) ? place : kMissing;
    return place;
  }

  HPS_FN static i32 vacant_frames(const Tiers& tiers, const Turn& turn) {
    return (i32)tiers.frames.size - turn.frames;
  }

  // Item i is miss j. A vacant frame is claimed here, before any search for victims can meet it.
  HPS_FN void line_up(const Tiers& tiers, const Turn& turn, i32 j, i32 i) const {
    moves.items[j] = i;
    if (j >= vacant_frames(tiers, turn)) return;
    tiers.states[moves.frames[j] = tiers.frames.vacant[turn.frames + j]] = arrived();
  }

  // Whether the frame that the hand has reached at `tick` may go. If it is too warm, it may cool.
  HPS_FN bool yields(const Tiers& tiers, i64 tick, i32 frame, i32 state, i64 in_vain) const {
    if (state & pins || ((clock - (state >> kClockShift)) & kClockMask) < kept) return false;
    if ((state & kHottest) <= kCold + in_vain / kFramesADegree) return true;
    if ((tick / tiers.frames.size + frame) % kCoolingLaps == 0) {
      atomic_cas(tiers.states + frame, state, state - 1);
    }
    return false;
  }

  // Does all but move the rows, and name the berths' tenants, which `swap` does on its way.
  HPS_FN void assign(const Tiers& tiers, const Turn& turn, i32 j, i32 frame) const {
    const i32 item = moves.items[j], row = rows[item], vacant = vacant_frames(tiers, turn);
    const i32 from = j < turn.unborn ? kVacant : place_of(*store, row) - kFirstBerth;
    Marks& marks = *cell<Marks>(*tiers.cache, kMarks, frame);
    i32 victim = kVacant, to = kVacant;
    if (j >= vacant) {
      victim = tiers.frames.tenants[frame];
      to = from == kVacant ? tiers.berths.vacant[turn.berths + j - vacant] : from;
      place_of(*store, victim) = kFirstBerth + to;
      if (marks.changed) mark_changed(*store, victim);
    } else if (from != kVacant) {
      tiers.berths.vacant[turn.berths - 1 - (j - turn.unborn)] = from;
    }
    marks.changed = false;
    tiers.frames.tenants[frame] = row;
    place_of(*store, row) = frames[item] = moves.frames[j] = frame;
    moves.from[j] = from, moves.victims[j] = victim, moves.to[j] = to;
  }

  HPS_FN void settle(const Tiers& tiers, const Turn& turn) const {
    const i32 taken = least(turn.misses, vacant_frames(tiers, turn));
    const i32 fetched = turn.misses - turn.unborn, victims = turn.misses - taken;
    TierCounts& counts = *tiers.counts;
    counts.frames += taken, counts.berths += victims - fetched;
    counts.fetched += fetched, counts.written_back += victims;
    if (use == kLookup) counts.berth_hits += fetched;
  }
};

// Copies each frame to its `to` berth, and its `from` berth to it. `items` is not read.
struct SwapOp {
  const Tiers* tiers;
  Moves moves;
  const i32* exact;
  i64 bound;

  HPS_FN i64 size() const { return exact ? *exact : bound; }
  HPS_FN void name_tenant(const Tiers& view, i64 j) const {
    const i32 berth = moves.to[j] == kVacant ? moves.from[j] : moves.to[j];
    if (berth != kVacant) view.berths.tenants[berth] = moves.victims[j];
  }
};

// Gives rows their initial values: those of the first *exact items, or else of all.
struct BearOp {
  Located target;
  const i32* items;
  const i32* exact;

  HPS_FN i64 size() const { return items ? *exact : target.list.size(); }
  HPS_FN i64 item(i64 j) const { return items ? items[j] : j; }
};

// An update marks the frame. This hands each frame's mark on to its row.
struct PassMarksOp {
  const Store* store;
  i64 frames;

  HPS_FN void operator()(i64 frame) const {
    Marks& marks = *cell<Marks>(*store->tiers->cache, kMarks, frame);
    if (!marks.changed) return;
    marks.changed = false;
    const i32 row = store->tiers->frames.tenants[frame];
    if (row != kVacant) mark_changed(*store, row);
  }
};

}  // namespace heterps
