// Moving rows between ranks: into a peer's memory, or into and out of a collective's buffer.
#include "../common/exchange_ops.h"
#include "subwarp.cuh"

using namespace heterps;

// Calls body(item, the codec of its part, its place on the wire) on a subwarp for each item.
template <class Body>
HPS_FN void for_rows(const Wire& wire, Body body) {
  for_items(wire.parts.count, [&](i64 part) { wire.count_bytes(part, kDim); });
  for_items_by_subwarp(wire.parts.size(), [&](i64 item) {
    const i32 part = wire.parts.part_of((i32)item);
    body((i32)item, wire.codec(part), wire.row(part, (i32)item, kDim));
  });
}

// A key with no row reads zeros, or its initial value.
HPS_FN void load_row(const Source& from, const Stored* vectors, i32 entry, i32 row,
                     RowShare& values) {
  values.clear();
  if (row >= 0) values.load(vectors, row);
  if (from.absent != kInitial || row != kMissing) return;
  const Table& table = from.located.group->tables[from.located.list.tables[entry]];
  if (table.creates_on_pull()) values.draw(table, from.located.list.keys[entry]);
}

HPS_FN u32 subwarp_peak(const Vector& row) {
  u32 peak = 0;
  for_elements([&](int i, int) { peak = max(peak, magnitude_bits(row[i])); });
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) {
    peak = max(peak, __shfl_xor_sync(subwarp_mask(), peak, distance));
  }
  return peak;
}

HPS_KERNEL send_rows(SendRowsOp op) {
  if (op.to.parts.size() == 0) return;  // An empty matrix has no address, and comes with no group.
  const Stored* vectors = op.vectors<Stored>();
  for_rows(op.to, [&](i32 item, Codec codec, char* to) {
    const i32 entry = op.entry(item), number = op.row_of(entry);
    RowShare stored;
    load_row(op, vectors, entry, number, stored);
    const bool marked = number == kMissing && op.absent == kMarked;
    Vector row;
    for_elements([&](int i, int) { row[i] = marked ? not_a_number() : stored[i]; });
    if (codec == kExact) return row.store((float*)to);

    const u32 peak = codec == kInt16 ? subwarp_peak(row) : 0;
    if (codec == kInt16 && subwarp_lane() == 0) *(u32*)to = peak;
    u16* codes = (u16*)(codec == kInt16 ? to + sizeof peak : to);
    for_elements([&](int i, int column) { codes[column] = encode(codec, row[i], float_of(peak)); });
  });
}

HPS_KERNEL receive_rows(ReceiveRowsOp op) {
  for_rows(op.from, [&](i32 item, Codec codec, const char* from) {
    Vector row;
    if (codec == kExact) {
      row.load((const float*)from);
    } else {
      const float peak = codec == kInt16 ? *(const float*)from : 0.0f;
      const u16* codes = (const u16*)(codec == kInt16 ? from + sizeof peak : from);
      for_elements([&](int i, int column) { row[i] = decode(codec, codes[column], peak); });
    }
    row.store(op.out + (i64)item * kDim);
  });
}
