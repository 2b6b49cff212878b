// The cells of one column, in memory that someone else owns. Every format becomes these.
#pragma once

#include <cstring>

#include "numbers.h"

namespace heterps::reader {

// A row has one item, or with `bounds` any number.
struct Column {
  enum Type : u8 { kAbsent, kText, kInt64, kUint64, kFloat64, kFloat32 };
  Type type = kAbsent;
  const char* items = nullptr;  // Numbers, or each text's Span.
  i64 stride = 0;
  const char* text = nullptr;
  const u8* valid = nullptr;  // Arrow's bitmap, if any item is null.
  i64 first_bit = 0;
  const i32* bounds = nullptr;
  const float* weights = nullptr;
  char decimal = 0;
  bool zero_is_empty = false;  // As an id.

  i64 begin(i64 row) const { return type == kAbsent ? 0 : bounds ? bounds[row] : row; }
  i64 end(i64 row) const { return begin(row + 1); }

  template <class T>
  T load(i64 item) const {
    T value;
    memcpy(&value, items + item * stride, sizeof value);
    return value;
  }

  [[gnu::always_inline]] bool is_null(i64 item) const {
    const i64 bit = first_bit + item;
    if (valid && !(valid[bit / 8] >> bit % 8 & 1)) return true;
    return type == kFloat64 ? std::isnan(load<double>(item))
                            : type == kFloat32 && std::isnan(load<float>(item));
  }

  Text whole_text_of(i64 item) const {
    const Span span = load<Span>(item);
    return between(text + span.begin, text + span.end);
  }

  Text text_of(i64 item) const { return trimmed(whole_text_of(item)); }

  bool has_value(i64 item) const {
    return !is_null(item) && !(type == kText && is_missing(text_of(item)));
  }

  Number number_of(i64 item) const {
    switch (type) {
      case kInt64: return whole_number(load<i64>(item), (double)load<i64>(item));
      case kUint64: return whole_number(load<u64>(item), (double)load<u64>(item));
      case kFloat64: return stored_number(load<double>(item), 0x1p53);
      case kFloat32: return stored_number(load<float>(item), 0x1p24);
      default: return read_number(text_of(item), decimal);
    }
  }

  // As a text file would have it.
  std::string written(i64 item) const {
    if (!has_value(item)) return {};
    char buffer[32];
    const auto print = [&](auto value) {
      return std::string(buffer, std::to_chars(buffer, std::end(buffer), value).ptr);
    };
    switch (type) {
      case kInt64: return print(load<i64>(item));
      case kUint64: return print(load<u64>(item));
      case kFloat64: return print(load<double>(item));
      case kFloat32: return print(load<float>(item));
      default: return std::string(text_of(item));
    }
  }
};

// 1 for a click, 0 or -1 for none, and kNoLabel for anything else.
constexpr int kNoLabel = 2;

inline int label_of(const Column& column, i64 item, const Number& number) {
  if (number.form == Number::kWhole && std::abs(number.value) <= 1) return (int)number.value;
  if (column.type != Column::kText) return kNoLabel;
  const Text text = column.text_of(item);
  for (Text word : {"true", "yes", "t", "y"}) {
    if (spells(text, word)) return 1;
  }
  for (Text word : {"false", "no", "f", "n"}) {
    if (spells(text, word)) return 0;
  }
  return kNoLabel;
}

}  // namespace heterps::reader
