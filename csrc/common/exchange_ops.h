// Arguments of the operations that move keys and rows between ranks, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// On a hop, a rank sends each of its keys to one peer. A part is the keys that go to one peer, or
// that came from one, and a slot is a key's place among all that the rank sends.
#pragma once

#include "element.h"
#include "pull_ops.h"

namespace heterps {

// A key as it travels. It is three words wide, so it can be moved as a row of dim 3.
struct Packet {
  u32 low, high;
  i32 table;
};

// Sorts unique keys into parts, keeping their order within each.
struct PartitionOp {
  KeyList list;
  const i32* part_by_owner;  // [world]
  i64 world;
  i64 parts;
  i32* slots;
  i32* starts;  // [parts + 1]
  Packet* packets;

  HPS_FN i32 part(i64 i) const { return part_by_owner[owner_of(list.keys[i], world)]; }
  HPS_FN void pack(i32 i, i32 slot) const {
    slots[i] = slot;
    packets[slot] = {(u32)list.keys[i], (u32)((u64)list.keys[i] >> 32), list.tables[i]};
  }
};

// Items that lie in a buffer for each peer. Part p has those from starts[p] to starts[p + 1].
struct Parts {
  const i32* starts;
  const i64* bases;   // Each buffer's address,
  i64 offset;         // the bytes that come before its items,
  const i32* firsts;  // and the items that come before the part's. Absent means none.
  i64 count;
  i64* bytes_moved;  // If given, the bytes moved so far for each part.

  HPS_FN i32 size() const { return starts[count]; }
  HPS_FN i32 part_of(i32 item) const {
    i32 low = 0;  // All items take the same steps, so there is no branch to mispredict.
    for (i32 left = (i32)count; left > 1; left -= left / 2) {
      low += starts[low + left / 2] <= item ? left / 2 : 0;
    }
    return low;
  }
  HPS_FN char* at(i32 part, i32 item, i64 bytes) const {
    const i64 before = item - starts[part] + (firsts ? firsts[part] : 0);
    return (char*)(bases[part] + offset + before * bytes);
  }
  HPS_FN void count_bytes(i64 part, i64 bytes) const {
    if (bytes_moved) bytes_moved[part] += (starts[part + 1] - starts[part]) * bytes;
  }
};

// Finds this rank's part in each peer's window, from the starts that the peer's partition wrote.
struct SurveyOp {
  const i64* windows;  // 0 for a peer that is not linked to this rank.
  i64 offset;
  i64 count;
  i64 own;
  i64 bound;
  Fault fault;
  i32* starts;
  i32* firsts;

  // Writes firsts[peer], and returns the size of the part.
  HPS_FN i32 visit(i64 peer) const {
    firsts[peer] = 0;
    if (!windows[peer] || is_fatal(*fault.word)) return 0;
    const i32* theirs = (const i32*)(windows[peer] + offset);
    return theirs[own + 1] - (firsts[peer] = theirs[own]);
  }
};

// Unpacks the parts' keys in order. After a fatal fault they are padding, since the packets may
// never have been written.
struct ReceiveKeysOp {
  Parts from;
  Fault fault;
  i64* keys;
  i32* tables;
  i64 bound;

  HPS_FN void unpack(i64 i, Packet packet) const {
    keys[i] = (i64)((u64)packet.high << 32 | packet.low);
    tables[i] = packet.table;
  }
};

struct AddCountOp {
  KeyList list;
  i64* total;

  HPS_FN void operator()() const { *total += list.size(); }
};

// How a row is written for the network. An int16 row starts with its largest magnitude.
enum Codec : i64 { kExact, kBFloat16, kInt16 };

// A row's largest magnitude is the largest of these, which is not finite if any element is not.
HPS_FN u32 magnitude_bits(float x) { return bits_of(x) & 0x7FFFFFFFu; }

// It has no call to fminf and no early return, which would keep a CPU's loop from being vectorized.
HPS_FN u16 encode(Codec codec, float x, float peak) {
  if (codec == kInt16) {
    const float scaled = rintf(x / peak * 32767.0f);
    return (u16)(i32)((peak > 0.0f) & (peak <= kFloatMax) ? scaled : 0.0f);
  }
  const u32 magnitude = least(magnitude_bits(x), bits_of(BFloat16::kMax));
  const u16 code = BFloat16::nearest(float_of((bits_of(x) & 0x80000000u) | magnitude));
  return within(x, kFloatMax) ? code : (u16)(bits_of(not_a_number()) >> 16);
}

HPS_FN float decode(Codec codec, u16 x, float peak) {
  return codec == kInt16 ? (float)(short)x / 32767.0f * peak : BFloat16::load(x);
}

// Rows in parts. The rank's own part crosses no network, so it is never compressed.
struct Wire {
  Parts parts;
  Codec compression;
  i64 own;

  HPS_FN Codec codec(i64 part) const { return part == own ? kExact : compression; }
  HPS_FN i64 row_bytes(i64 part, int dim) const {
    return codec(part) == kExact   ? 4 * dim
           : codec(part) == kInt16 ? 4 + (dim + 1) / 2 * 4
                                   : 2 * dim;
  }
  HPS_FN char* row(i32 part, i32 item, int dim) const {
    return parts.at(part, item, row_bytes(part, dim));
  }
  HPS_FN void count_bytes(i64 part, int dim) const {
    parts.count_bytes(part, row_bytes(part, dim));
  }
};

// Writes the source's row for each item. A source with no list of rows is read in order.
struct SendRowsOp : Source {
  Wire to;

  HPS_FN i32 row_of(i32 entry) const { return located.rows ? row(entry) : entry; }
};

struct ReceiveRowsOp {
  Wire from;
  float* out;
};

// Turns cells that name items into cells that reach those items where they lie, so that a sum
// reads its terms straight from the peers. They are cells of a matrix that starts at `origin`, and
// whose rows are kFarStride floats apart.
constexpr int kFarBits = 30;
constexpr i64 kFarStride = 1 << kFarBits;

struct AimOp {
  Parts from;
  i64 dim;
  i64 origin;
  const i32* segment_starts;
  const i32* segment_count;
  const Cell* cells;
  Cell* aimed;

  HPS_FN i32 cell_count() const { return segment_starts[*segment_count]; }
  // Where the part's item 0 would lie, in floats from the origin.
  HPS_FN i64 base(i32 part) const { return ((i64)from.at(part, 0, 4 * dim) - origin) / 4; }
  template <class BaseOf>
  HPS_FN void aim(i64 i, BaseOf base_of) const {
    const i32 item = cells[i].row;
    const i64 floats = base_of(item) + item * dim;
    aimed[i] = {(i32)(floats >> kFarBits), (i32)(floats & (kFarStride - 1))};
  }
};

// The largest of the peers' words, for each place.
struct LargestOp {
  const i64* windows;  // 0 for a peer that is not linked to this rank.
  i64 count;
  i64* out;
  i64 size;

  HPS_FN void operator()(i64 i) const {
    i64 most = 0;
    for (i64 peer = 0; peer < count; ++peer) {
      const i64 word = windows[peer] ? ((const i64*)windows[peer])[i] : 0;
      most = word > most ? word : most;
    }
    out[i] = most;
  }
};

}  // namespace heterps
