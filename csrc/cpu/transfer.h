// What saving and loading do in host memory.
#pragma once

#include "../common/hash.h"
#include "parallel.h"

namespace heterps::cpu {

struct OwnersOp {
  const i64* keys;
  i64 count;
  i64 world;
  i32* ranks;
};

inline void owners(const Context& context, const OwnersOp& op) {
  for_items(context, op.count, [&](i64 i) { op.ranks[i] = owner_of(op.keys[i], op.world); });
}

// Between some rows of a column, and the same rows packed in order.
struct CopyRowsOp {
  char* column;
  const i32* rows;
  char* packed;
  i64 count;
  i64 row_bytes;
  i64 scattering;
};

inline void copy_rows(const Context& context, const CopyRowsOp& op) {
  const i64 bytes = op.row_bytes;
  for_ranges(context, op.count, op.count, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch(op.column + op.rows[i + kAhead] * bytes, bytes);
      char *own = op.column + op.rows[i] * bytes, *packed = op.packed + i * bytes;
      if (op.rows[i] < 0) continue;
      memcpy(op.scattering ? own : packed, op.scattering ? packed : own, bytes);
    }
  });
}

}  // namespace heterps::cpu
