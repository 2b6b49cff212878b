// The int8 and int4 rows of heterps/table/quantize.py, which kernels only read. A row's codes fill
// whole words, and its scale and its offset follow them.
#pragma once

#include "base.h"

namespace heterps {

template <int kBits>
struct Quantized {
  using Stored = u8;
  static constexpr u32 kTopCode = (1u << kBits) - 1;

  static HPS_FN i64 code_words(i64 dim) { return (dim * kBits + 31) >> 5; }
  static HPS_FN u32 code(const u8* row, i64 column) {
    return row[column * kBits >> 3] >> (column * kBits & 7) & kTopCode;
  }
};

using Int8 = Quantized<8>;
using Int4 = Quantized<4>;

// Of a code. It is 0 for an element of any other kind.
template <class Element>
constexpr int kCodeBits = 0;
template <int kBits>
constexpr int kCodeBits<Quantized<kBits>> = kBits;

// How many of Element::Stored a row takes.
template <class Element, class Dim>
HPS_FN auto stored_width(Dim dim) {
  if constexpr (kCodeBits<Element> == 0) return dim;
  else return 4 * (Element::code_words(dim) + 2);
}

// From a row's codes to its values.
struct Scaling {
  float scale, offset;

  template <class Element>
  static HPS_FN Scaling of(const u8* row, i64 dim) {
    const float* after_codes = (const float*)row + Element::code_words(dim);
    return {after_codes[0], after_codes[1]};
  }

  // With a large scale, the product may overflow although the value does not. So both terms are
  // halved, and their sum doubled. A branch would stay in the CPU's loop over a row.
  HPS_FN float value(float code) const {
    const u32 exponent = (u32)(scale > 0x1p119f) << 23;
    const float part = float_of(bits_of(1.0f) - exponent);
    return (offset * part + scale * part * code) * float_of(bits_of(1.0f) + exponent);
  }
};

}  // namespace heterps
