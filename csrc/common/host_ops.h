// Arguments of the operations that only the CPU runs.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
#pragma once

#include "index_ops.h"

namespace heterps {

// The hosts' own barrier. It may be repeated, so that Python can look up between short waits.
struct MeetOp {
  i64* rounds;  // Each rank's latest, `stride` words apart.
  i64 stride;
  i64 count;
  i64 own;
  i64 round;
  i64 patience;
  i64* arrived;  // For each rank, whether it has reached the round.
};

// Writes the rank that owns each key.
struct OwnersOp {
  const i64* keys;
  i64 count;
  i64 world;
  i32* ranks;
};

// Copies between some rows of a column and the same rows packed in order.
struct CopyRowsOp {
  char* column;
  const i32* rows;
  char* packed;
  i64 count;
  i64 row_bytes;
  i64 scattering;
};

// Direct I/O needs its offsets, lengths and buffers to be multiples of this many bytes.
constexpr i64 kDiskBlock = 4096;

// Copies the record at each offset to its entry of `to`. The offsets ascend.
struct ReadRecordsOp {
  i64 descriptor;
  const i64* offsets;
  const i64* entries;
  i64 count;
  char* to;
  i64 record_bytes;
  char* buffers;  // One for each read in flight, each of whole blocks and aligned to one.
  i64 buffer_bytes;
  i64 buffer_count;
  i64 queued;  // Otherwise, or where there is no AIO, each buffer has a thread.
  i64* error;  // An errno, which starts at 0.
};

// Sets *stop to 1 if the group has no room for the rows that `insert` would create for the target.
// Otherwise it leaves *stop as it is.
struct CheckRoomOp {
  Located target;
  i64* stop;
};

}  // namespace heterps
