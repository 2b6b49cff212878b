// The commonest cells: blank, plain digits, a plain word, or a stored number.
//
// A loop down one column meets cells that are alike, so its branches are predicted. It gives the
// keys that the general code would, and leaves every other cell to that.
#pragma once

#include "keys.h"

namespace heterps::reader {

struct Plain {
  static constexpr i32 kNotPlain = -1;
  i64 key = 0;
  float number = NAN;
  i32 length = 0;
};

constexpr Plain kNotPlain{0, 0, Plain::kNotPlain};

inline Plain plain_number(double value) {
  const float number = narrowed(value);
  return {bucket_key(number), number, 1};
}

// `parts_usually` is whether only the usual separators, if any, make the cell a list.
template <bool is_number>
[[gnu::always_inline]] inline Plain plain_text(Text text, bool parts_usually) {
  if (text.empty()) return {};
  if (!is_number && text.size() > 5 &&
      !may_be_time(text)) {  // No word that has a meaning is as long, but for "#VALUE!".
    const Digest digest(text);
    const bool is_trimmed = (int8_t)text.front() > '#' && (int8_t)text.back() > ' ';
    if (digest.classes == kWordCharacter && is_trimmed && parts_usually)
      return {(i64)digest.hash, 0, 1};
  }
  u64 bits = 0;
  if (!read_digits(text, bits)) return kNotPlain;
  return is_number ? plain_number((double)bits) : Plain{(i64)bits, 0, 1};
}

// Writes `count` of them, from row `first` on, `stride` apart.
template <bool is_number>
void read_plain(const Column column, bool parts_usually, i64 first, i64 count, Plain* out,
                i64 stride) {
  const auto each = [&](auto read) {
    for (i64 i = 0; i < count; ++i) {
      out[i * stride] = column.is_null(first + i) ? Plain{} : read(first + i);
    }
  };
  if (column.bounds || column.type == Column::kAbsent) {
    for (i64 i = 0; i < count; ++i) out[i * stride] = kNotPlain;
  } else if (column.type == Column::kText) {
    each([&](i64 row) { return plain_text<is_number>(column.whole_text_of(row), parts_usually); });
  } else if (column.type == Column::kInt64) {
    each([&](i64 row) {
      const i64 value = column.load<i64>(row);
      return is_number ? plain_number((double)value) : Plain{value, 0, 1};
    });
  } else {
    each([&](i64 row) {
      const Number number = column.number_of(row);
      if (is_number) return std::isfinite(number.value) ? plain_number(number.value) : kNotPlain;
      return number.form == Number::kWhole ? Plain{(i64)number.bits, 0, 1} : kNotPlain;
    });
  }
}

}  // namespace heterps::reader
