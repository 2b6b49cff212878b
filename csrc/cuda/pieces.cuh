// The pieces of the segments that are longer than one piece.
#pragma once

#include "../common/store_ops.h"

namespace heterps {

struct alignas(8) Entry {
  i32 id, position;
};

struct alignas(16) Piece {
  i32 id;        // The distinct key.
  i32 first;     // The segment's first piece. The others follow it.
  u32 arrivals;  // A counter for one node of the segment's tree; 0 between launches.
};

struct Pieces {
  i32* count;
  Piece* items;
};

}  // namespace heterps
