// Reading the values of one stored row, in any of the formats that a lookup can read.
#pragma once

#include "../common/quantized.h"
#include "columns.h"
#include "registry.h"

namespace heterps::cpu {

// Calls body(column, value) on each column. The calls must not depend on one another.
template <class Element, class Dim, class Body>
HPS_FN void for_values(const typename Element::Stored* row, Dim dim, Body body) {
  constexpr int kBits = kCodeBits<Element>;
  if constexpr (kBits == 0) {
    for_columns(dim, [&](i64 c) { body(c, Element::load(row[c])); });
  } else {
    const Scaling scaling = Scaling::of<Element>(row, dim);
    i64 c = 0;
    for (; c + kLanes <= dim; c += kLanes) {
      // Each lane takes the word that has its code, and shifts it. GCC finds no such loop itself.
      using Words = u32 __attribute__((vector_size(4 * kLanes)));
      u32 low, high;
      memcpy(&low, row + c * kBits / 8, 4);
      memcpy(&high, row + (c + kLanes) * kBits / 8 - 4, 4);
      const Words shifts = Words{0, 1, 2, 3, 4, 5, 6, 7} * kBits % 32;
      const Words codes = Words{low, low, low, low, high, high, high, high} >> shifts;
      for_lanes<kLanes>(0, [&](i64 lane) {
        body(c + lane, scaling.value((float)(i32)(codes[lane] & Element::kTopCode)));
      });
    }
    for (; c < dim; ++c) body(c, scaling.value((float)Element::code(row, c)));
  }
}

// As HPS_OFFER_BY_ELEMENT, for an operation that only reads rows.
#define HPS_OFFER_BY_READ_ELEMENT(op)                                                      \
  if (request.name == #op && request.element == "Int8") return operation_of<op<Int8>>(); \
  if (request.name == #op && request.element == "Int4") return operation_of<op<Int4>>(); \
  HPS_OFFER_BY_ELEMENT(op)

}  // namespace heterps::cpu
