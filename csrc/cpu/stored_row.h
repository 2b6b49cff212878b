// Reading the values of one stored row, in any of the formats that a lookup can read.
#pragma once

#include "../common/quantized.h"
#include "columns.h"
#include "registry.h"

namespace heterps::cpu {

// Rows of codes lie across lines in no order, so a loop that ends with the row's last line would be
// mispredicted.
HPS_FN void prefetch_row(const u8* row, i64 bytes) {
  for (i64 at = 0; at < std::min<i64>(bytes, 512); at += kLineBytes) prefetch(row + at);
  prefetch(row + bytes - 1);
}

// Calls body(column, value) on each column. The calls must not depend on one another.
template <class Element, class Dim, class Body>
HPS_FN void for_values(const typename Element::Stored* row, Dim dim, Body body) {
  constexpr int kBits = kCodeBits<Element>;
  if constexpr (kBits == 0) {
    for_columns(dim, [&](i64 c) { body(c, Element::load(row[c])); });
  } else {
    const Scaling scaling = Scaling::of<Element>(row, dim);
    i64 c = 0;
    for (const u8* at = row; c + kLanes <= dim; c += kLanes, at += kBits) {
      // From a plain loop over the codes, GCC makes slower code.
      using Codes = i32 __attribute__((vector_size(4 * kLanes)));
      const Codes codes = kBits == 8 ? Codes{at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]}
                                     : *(const i32*)at >> Codes{0, 4, 8, 12, 16, 20, 24, 28} & 15;
      for_lanes<kLanes>(0, [&](i64 lane) { body(c + lane, scaling.value((float)codes[lane])); });
    }
    if constexpr (std::is_integral_v<Dim>) {  // A constant dim is of whole registers.
      for (; c < dim; ++c) body(c, scaling.value((float)Element::code(row, c)));
    }
  }
}

// As HPS_OFFER_BY_ELEMENT, for an operation that only reads rows.
#define HPS_OFFER_BY_READ_ELEMENT(op)                                                      \
  if (request.name == #op && request.element == "Int8") return operation_of<op<Int8>>(); \
  if (request.name == #op && request.element == "Int4") return operation_of<op<Int4>>(); \
  HPS_OFFER_BY_ELEMENT(op)

}  // namespace heterps::cpu
