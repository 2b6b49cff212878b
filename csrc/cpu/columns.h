// Loops over one row's columns. A row is too short to repay the checks of a plain loop.
#pragma once

#include <type_traits>

#include "parallel.h"

namespace heterps::cpu {

constexpr i64 kLanes = 8;  // Floats in a register of AVX2.

template <i64 kValue>
using Fixed = std::integral_constant<i64, kValue>;

// Calls body(dim). Counting the columns of a narrow row costs more than its arithmetic, so if the
// row is a few whole registers, and the case is common enough to compile again, dim is a constant.
// Each such dim has a push_dim*.cpp.
template <bool kCommon, class Body>
void with_dim(i64 dim, Body body) {
  if constexpr (kCommon) {
    if (dim == 1 * kLanes) return body(Fixed<1 * kLanes>());
    if (dim == 2 * kLanes) return body(Fixed<2 * kLanes>());
    if (dim == 3 * kLanes) return body(Fixed<3 * kLanes>());
    if (dim == 4 * kLanes) return body(Fixed<4 * kLanes>());
  }
  body(dim);
}

template <i64 kCount, class Body>
HPS_FN void for_lanes(i64 first, Body body) {
#pragma omp simd
  for (i64 lane = 0; lane < kCount; ++lane) body(first + lane);
}

// Calls body(column) on each column. The calls must not depend on one another.
template <class Dim, class Body>
HPS_FN void for_columns(Dim dim, Body body) {
  if constexpr (!std::is_integral_v<Dim>) {
    for_lanes<Dim::value>(0, body);
  } else {
    i64 c = 0;
    for (; c + 4 * kLanes <= dim; c += 4 * kLanes) for_lanes<4 * kLanes>(c, body);
    if (c == dim) return;
#pragma omp simd
    for (i64 rest = c; rest < c + (dim & (4 * kLanes - 1)); ++rest) body(rest);
  }
}

template <class Value, class Dim>
HPS_FN void prefetch_row(const Value* row, Dim dim) {
  if constexpr (std::is_integral_v<Dim>) {
    prefetch(row, dim * sizeof(Value));
  } else {
    constexpr i64 kBytes = Dim::value * sizeof(Value);
    for (i64 at = 0; at < kBytes; at += kLineBytes) prefetch((const char*)row + at);
  }
}

}  // namespace heterps::cpu
