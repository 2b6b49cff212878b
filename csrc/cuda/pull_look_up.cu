// Finding keys and copying their vectors, in one pass.
#include "gather.cuh"

using namespace heterps;

struct LookUpWork {
  i64 share;  // The keys that each subwarp takes.
  i64 table;  // Of all keys, if the list has no tables.
  // If given, a key that is to get a row reads its initial value, and has its table written here.
  // The others have kPadding.
  i32* new_tables;
  i32* new_end;  // It starts at 0, and becomes the number of keys if any is to get a row.
};

HPS_KERNEL_FITTING(kLeanGatherBlocks) look_up(LookUpOp op, LookUpWork work) {
  follow();
  const i64 first = grid_thread() / kLanes * work.share, i = first + subwarp_lane();
  const i64 end = least(first + work.share, op.list.bound);
  Place place;
  if (i < end) {
    place.key = op.list.keys[i];
    place.table = op.list.tables ? op.list.tables[i] : (i32)work.table;
    place.row = find_row(*op.group, place.key, place.table);
    if (op.found) {
      op.found[i] = place.row >= 0;
      if (place.row < 0) place.row = op.row_for_missing(place.key, place.table);
    }
    if (work.new_tables) {
      const Table& table = op.group->tables[place.table];
      place.is_new = place.row < 0 && table.creates_on_pull() && !table.pads(place.key);
      work.new_tables[i] = place.is_new ? place.table : kPadding;
      if (place.is_new && !*work.new_end) *work.new_end = (i32)op.list.bound;
    }
  }
  const Stored* vectors = (const Stored*)op.group->columns[kVector];
  for_rows<kCopyDepth, true>(op.group, vectors, place, i < end, [&](int lane, i32, auto& stored) {
    Vector values;
    for_elements([&](int e, int) { values[e] = stored[e]; });
    if (first + lane < end) write_output<Float32>(op.values + (first + lane) * kDim, true, values);
  });
}
