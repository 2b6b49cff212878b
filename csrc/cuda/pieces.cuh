// The work list of the segments that are too long to be summed in one round of loads.
#pragma once

#include "../common/push_ops.h"

namespace heterps {

// A short segment has at most this many occurrences, and is in no list.
constexpr i32 kShort = 4;

struct alignas(16) Piece {
  i32 id;     // The unique key.
  i32 index;  // Among the segment's pieces, which are listed in order.
  i32 begin;
  i32 segment_end;
};

// Segments of one piece are listed apart, so that the subwarps of a warp have about as much to do.
struct Pieces {
  i32* counts;  // Of the two lists.
  Piece* parts;
  Piece* wholes;
  u32* arrivals;  // For each part, a count for one node of its tree; 0 between launches.
};

}  // namespace heterps
