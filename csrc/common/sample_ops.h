// Arguments of the operations that draw keys from a table, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// A bin is a range of the index's hash, so its keys lie in neighbouring slots. A draw is a bin and
// an offset into its keys' weights, with the keys in the order of their owners' hash. So it depends
// on no slot or row number, and a rank's keys follow those of the lower ranks.
#pragma once

#include "policy_ops.h"

namespace heterps {

// An even draw tries a bin and an offset below kBinRoom, until there is a key there. That is exact
// unless a bin has more keys, which one in 10^16 does.
constexpr i64 kBinKeys = 8, kBinRoom = 40;

// A batch of draws is the first successes of its attempts. One batch in a million has too few, and
// repeats some.
constexpr i32 kBatchDraws = 16, kBatchAttempts = 256;

// A table is read from a copy of its keys if the index has this many times the copy's slots.
constexpr i64 kSparseRatio = 8;

struct Population {
  const TableGroup* group;
  i64 table;
  const i64* all_rows;   // The table's, on all ranks. Absent on a lone rank.
  const i64* most_uses;  // Of any row on any rank. Absent for even weights.
  i64 power;             // A float's bits.
  i64 most_bins;
  Slot* copy;  // If given, room for an index of this table alone. It starts empty.
  i64 copy_room;

  // 0 if the copy is not used.
  HPS_FN i64 copy_slots() const {
    const i64 slots = 2 * group->table_counts[table].rows + 1;
    return slots <= copy_room && kSparseRatio * slots <= group->slot_count ? slots : 0;
  }
  HPS_FN void copy_key(const Slot& slot, i64 slots) const {
    if (slot.tag == table + 1) place_key(copy, slots, slot.key, (i32)table, slot.row);
  }
};

// The rows of a group that counts uses, by number.
struct CountedRows {
  const Owner* owners;
  const Usage* usage;
  const i64* keys;
  i64 count;
  Owner owner;

  HPS_FN explicit CountedRows(const Population& all)
      : owners(cell<Owner>(*all.group, kOwners, 0)), usage(cell<Usage>(*all.group, kUsage, 0)),
        keys(cell<i64>(*all.group, kKeys, 0)), count(all.group->capacity),
        owner((Owner)(all.table + 1)) {}

  // Negative unless the row is the table's.
  HPS_FN i32 uses(i64 row) const {
    return (usage[row].count & kMostCount) | -(i32)(owners[row] != owner);
  }
};

struct Draw {
  i64 bin, offset;
};

struct DrawnKey {
  i64 key, weight;
};

// The threads that read a bin together, each kDepth slots at a time. A GPU also has a warp do so.
template <int kLoads>
struct OneThread {
  static constexpr int kSize = 1, kDepth = kLoads;
  static HPS_FN int lane() { return 0; }
  static HPS_FN bool any(bool own) { return own; }
  static HPS_FN i64 sum(i64 own) { return own; }
  // The value of the first thread that has one.
  static HPS_FN DrawnKey first(bool, DrawnKey own) { return own; }
};

// Most rows have fewer uses than this, so their weights are worth working out beforehand.
constexpr i32 kFewUses = 256;

struct Bins {
  const Slot* slots;
  const Usage* usage;
  const i64* known_weights = nullptr;  // [kFewUses], which only even weights can do without.
  i64 slot_count, rows, count, most_uses;
  u64 width;  // Of a bin, rounded down.
  double power, scale = 0x1p62;
  i32 table;

  HPS_FN explicit Bins(const Population& all)
      : slots(all.group->slots), usage(cell<Usage>(*all.group, kUsage, 0)),
        slot_count(all.group->slot_count),
        rows(all.all_rows ? *all.all_rows : all.group->table_counts[all.table].rows),
        count(least(rows > kBinKeys ? ceil_div(rows, kBinKeys) : 2, all.most_bins)),
        most_uses(all.most_uses ? *all.most_uses : 0), width(~0ull / count),
        power(float_of((u32)all.power)), table((i32)all.table) {
    if (const i64 copied = all.copy_slots()) slots = all.copy, slot_count = copied;
    for (i64 left = most_uses ? rows : 0; left; left >>= 1) scale /= 2;
  }

  // A whole number, so that sums do not depend on their order. If no row has a use, all weigh 1.
  HPS_FN i64 work_out_weight(i32 uses) const {
    if (uses == 0 || uses > most_uses) return !most_uses;
    const i64 rounded = (i64)(pow((double)uses / most_uses, power) * scale + 0.5);
    return rounded ? rounded : 1;
  }
  HPS_FN i64 weight_of_uses(i32 uses) const {
    return uses < 0 ? 0 : uses < kFewUses ? known_weights[uses] : work_out_weight(uses);
  }
  HPS_FN i64 weight(bool counts, i32 row) const {
    return most_uses && counts ? weight_of_uses(usage[row].count & kMostCount) : counts;
  }

  HPS_FN i64 bin_of(i64 key) const { return (i64)high_product(key_hash(key, table), count); }
  HPS_FN i64 first_slot(i64 bin) const { return (i64)high_product(bin * width, slot_count); }

  // The whole team calls body(whether the slot's key is in the bin, the slot), in step.
  template <class Team, class Body>
  HPS_FN void for_slots(i64 bin, Body body) const {
    const u64 beyond = bin + 1 < count ? (bin + 1) * (width + 1) : ~0ull;
    const i64 first = first_slot(bin), end = first + slot_count;
    const i64 last_home = (i64)high_product(beyond, slot_count);
    for (i64 start = first; start < end; start += Team::kSize * Team::kDepth) {
      auto place = [&](int i) { return start + i * Team::kSize + Team::lane(); };
      Slot some[Team::kDepth];
      for (int i = 0; i < Team::kDepth; ++i) {
        const i64 at = least(place(i), end - 1);
        some[i] = slots[at < slot_count ? at : at - slot_count];
      }
      bool is_past = false;
      for (int i = 0; i < Team::kDepth; ++i) {
        const bool is_own = (place(i) < end) & (some[i].tag == table + 1);
        body(is_own & (bin_of(some[i].key) == bin), some[i]);
        is_past |= (some[i].tag == kEmpty) & (place(i) >= last_home);
      }
      if (Team::any(is_past)) return;
    }
  }

  template <class Team>
  HPS_FN i64 weigh(i64 bin) const {
    i64 sum = 0;
    for_slots<Team>(bin, [&](bool in_bin, const Slot& slot) { sum += weight(in_bin, slot.row); });
    return Team::sum(sum);
  }

  // By quickselect, which needs no memory. The weight is 0 if the offset is outside the bin.
  template <class Team>
  HPS_FN DrawnKey pick(Draw draw) const {
    for (u64 low = 0, high = ~0ull; draw.offset >= 0;) {
      DrawnKey pivot = {0, 0};
      u64 middle = 0;
      i64 below = 0;
      for_slots<Team>(draw.bin, [&](bool in_bin, const Slot& slot) {
        const u64 order = owner_hash(slot.key);
        const i64 own = weight(in_bin & (order - low <= high - low), slot.row);
        if (!pivot.weight && Team::any(own)) {
          pivot = Team::first(own, {slot.key, own}), middle = owner_hash(pivot.key);
        }
        below += order < middle ? own : 0;
      });
      if (!pivot.weight) break;
      below = Team::sum(below);
      if (draw.offset < below) {
        high = middle - 1;
        continue;
      }
      if (draw.offset < below + pivot.weight) return pivot;
      if (middle == high) break;
      draw.offset -= below + pivot.weight, low = middle + 1;
    }
    return {0, 0};
  }
};

// The draws of one or more streams: one for each rank. `weigh_attempts` and `weigh_rows` write this
// rank's part of the weights, and `draw_evenly` and `draw_by_weight` then read those of all ranks.
//
// On several ranks those two leave `draws` and `own_weights`. Once the lower ranks' weights are
// taken from the offsets, `pick_keys` writes the keys that this rank has, and zeros for the others.
struct SampleOp {
  Population population;
  i64 seed;
  const i64* seeds;  // If given, one for each stream.
  i64 streams;
  i64 count;  // Of each stream's draws.
  u8* attempt_weights;  // [stream][batch][attempt], or absent on a lone rank.
  i64* bin_weights;     // [most_bins], from zeros. To draw from, their running totals.
  Draw* draws;          // [stream][count], or absent on a lone rank.
  i64* own_weights;
  i64* keys;
  float* log_probabilities;

  HPS_FN i64 batches() const { return ceil_div<i64>(count, kBatchDraws); }
  HPS_FN u64 random_word(i64 stream, i64 position) const {
    const u64 table_seed = population.group->tables[population.table].seed;
    return draw(key_stream(~table_seed, seeds ? seeds[stream] : seed), position);
  }

  // `batch` counts through all streams.
  HPS_FN Draw attempt(const Bins& bins, i64 batch, i32 number) const {
    const u64 word = random_word(batch / batches(), batch % batches() * kBatchAttempts + number);
    return {(i64)high_product(word, bins.count),
            (i64)high_product(mix(word), least(bins.rows, kBinRoom))};
  }
  template <class Team>
  HPS_FN void weigh_attempt(const Bins& bins, i64 at) const {
    const i64 bin = attempt(bins, at / kBatchAttempts, at % kBatchAttempts).bin;
    attempt_weights[at] = (u8)least(bins.weigh<Team>(bin), kBinRoom);
  }
  template <class Team>
  HPS_FN bool succeeds(const Bins& bins, i64 batch, i32 number, Draw tried) const {
    if (attempt_weights) return tried.offset < attempt_weights[batch * kBatchAttempts + number];
    return tried.offset < bins.weigh<Team>(tried.bin);
  }
  // `chosen` has the batch's first successes.
  template <class Team>
  HPS_FN void draw_in_batch(const Bins& bins, i64 batch, i32 place, const Draw* chosen,
                            i32 successes) const {
    const i64 number = batch % batches() * kBatchDraws + place;
    const Draw own = successes ? chosen[place % successes] : nothing();
    if (number < count) deliver<Team>(bins, batch / batches() * count + number, own);
  }

  HPS_FN void weigh_row(const Bins& bins, i64 key, i32 uses) const {
    const i64 weight = bins.weight_of_uses(uses);
    if (weight) atomic_add(bin_weights + bins.bin_of(key), weight);
  }
  template <class Team>
  HPS_FN void draw_by_weight(const Bins& bins, i64 at) const {
    const i64 point = (i64)high_product(random_word(at / count, at % count), total(bins));
    i64 low = 0;
    for (i64 high = bins.count - 1; low < high;) {
      const i64 middle = (low + high) / 2;
      if (bin_weights[middle] > point) high = middle;
      else low = middle + 1;
    }
    const Draw chosen = {low, point - (low ? bin_weights[low - 1] : 0)};
    deliver<Team>(bins, at, bins.rows ? chosen : nothing());
  }

  HPS_FN i64 total(const Bins& bins) const {
    return bin_weights ? bin_weights[bins.count - 1] : bins.rows;
  }
  HPS_FN Draw nothing() const {
    raise_fault(population.group->fault, kNothingToDraw);
    return {0, -1};
  }
  template <class Team>
  HPS_FN void deliver(const Bins& bins, i64 at, Draw chosen) const {
    if (!draws) return pick_key<Team>(bins, at, chosen);
    const i64 own = bins.weigh<Team>(chosen.bin);
    if (Team::lane() == 0) draws[at] = chosen, own_weights[at] = own;
  }
  template <class Team>
  HPS_FN void pick_key(const Bins& bins, i64 at, Draw chosen) const {
    const DrawnKey drawn = bins.pick<Team>(chosen);
    if (Team::lane() != 0) return;
    keys[at] = drawn.key;
    log_probabilities[at] = drawn.weight ? (float)log((double)drawn.weight / total(bins)) : 0;
  }
};

// Raises *most to the count of the table's most used row.
struct MostUsesOp {
  Population population;
  i64* most;
};

}  // namespace heterps
