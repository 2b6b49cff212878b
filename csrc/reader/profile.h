// What a column holds, for the guess of its kind and the comparison of its form.
#pragma once

#include <map>
#include <unordered_set>
#include <vector>

#include "keys.h"

namespace heterps::reader {

// A decimal with a unit, or an accountant's negative one: $3.90, 3,9 kg, 12.5%, (1.5) or 1.5-.
inline bool is_formatted_number(Text text) {
  const size_t first = std::find_if(text.begin(), text.end(), is_digit) - text.begin();
  const size_t last = text.rend() - std::find_if(text.rbegin(), text.rend(), is_digit) - 1;
  if (first == text.size() || first > 4 || text.size() - last > 5) return false;
  const Text before = text.substr(0, first), after = text.substr(last + 1);
  const auto is_letter = [](char c) { return lower(c) >= 'a' && lower(c) <= 'z'; };
  // Letters before the number or touching it make a name, such as iOS 14.2 or 1.2b.
  if (std::any_of(before.begin(), before.end(), is_letter)) return false;
  if (!after.empty() && is_letter(after[0])) return false;
  return read_number(text.substr(first, last + 1 - first), '.').decimal;
}

// The commonest text: letters and digits that make no number, and are too many for a label.
inline bool is_plain_word(Text text) {
  u8 classes = 0;
  bool is_plain = text.size() > 5;
  for (u8 c : text) {
    classes |= kCharacterClasses[c];
    is_plain &= ((u8)(c - '0') < 10) | ((u8)((c | 32) - 'a') < 26);
  }
  return is_plain && classes == kWordCharacter;
}

// Whether it can be a time from 1990 to 2039, counted from 1970 in seconds times `scale`.
inline bool is_epoch(double value, double scale) {
  return value >= 631'152'000 * scale && value < 2'208'988'800 * scale;
}

// As finer counts from 1970 do, as 20240304102201 does, or as a spreadsheet's days from 1900 do.
// Whole days are dates.
inline bool may_be_other_time(const Number& number) {
  const double value = number.value;
  return is_epoch(value, 1e6) || is_epoch(value, 1e9) || (value >= 1990e10 && value < 2040e10) ||
         (value >= 1990e8 && value < 2040e8) ||
         (number.form == Number::kFraction && is_epoch((value - 25'569) * 86'400, 1));
}

// Also counts the cells that hold each of up to 32 `marks`.
inline std::map<std::string, i64> profile(const Column& column, i64 rows, Text marks) {
  i64 values = 0, numbers = 0, fractions = 0, points = 0, commas = 0, bracketed = 0, formatted = 0,
      width = 0, epochs = 0, other_times = 0;
  i64 labels[4] = {}, holding[32] = {};
  uint32_t bits[256] = {};
  for (size_t i = 0; i < marks.size(); ++i) bits[(u8)marks[i]] = 1u << i;
  for (i64 row = 0; row < rows; ++row) {
    width = std::max(width, column.end(row) - column.begin(row));
    for (i64 item = column.begin(row); item < column.end(row); ++item) {
      if (!column.has_value(item)) continue;
      if (column.type == Column::kText && is_plain_word(column.text_of(item))) {
        ++values;
        continue;
      }
      const Number number = column.number_of(item);
      const bool is_number = number.form != Number::kText && !number.code;
      ++values, numbers += is_number;
      fractions += number.form == Number::kAmbiguous || number.form == Number::kFraction;
      points += number.proof == '.', commas += number.proof == ',';
      epochs += is_number && (is_epoch(number.value, 1) || is_epoch(number.value, 1e3));
      other_times += is_number && may_be_other_time(number);
      ++labels[1 + label_of(column, item, number)];
      if (column.type != Column::kText || column.bounds) continue;
      const Text text = column.text_of(item);
      formatted += number.form == Number::kText && text.front() != '[' && text.front() != '{' &&
                   is_formatted_number(text);
      bracketed += (text.front() == '[' && text.back() == ']') ||
                   (text.front() == '{' && text.back() == '}');
      uint32_t held = 0;
      for (u8 c : text) held |= bits[c];
      for (; held; held &= held - 1) ++holding[__builtin_ctz(held)];
    }
  }
  std::map<std::string, i64> counts{
      {"values", values},  {"numbers", numbers},      {"fractions", fractions},
      {"points", points},  {"commas", commas},        {"bracketed", bracketed},
      {"width", width},    {"minus ones", labels[0]}, {"zeros", labels[1]},
      {"ones", labels[2]}, {"formatted", formatted},  {"epochs", epochs},
      {"other times", other_times}};
  for (size_t i = 0; i < marks.size(); ++i) counts[std::string(1, marks[i])] = holding[i];
  return counts;
}

struct Example {
  std::string text;
  i64 row;
};

// The first `most` distinct values, as text that has their keys, with the row of each. If there
// are `marks`, only those that hold one of these bytes.
inline std::vector<Example> examples(const Column& column, i64 start, i64 rows, Text marks,
                                     size_t most) {
  std::vector<Example> out;
  std::unordered_set<i64> seen;
  bool is_mark[256] = {};
  for (u8 c : marks) is_mark[c] = true;
  const bool is_text = column.type == Column::kText;
  if (!is_text && !marks.empty()) return out;
  for (i64 row = start; row < rows && out.size() < most; ++row) {
    for (i64 item = column.begin(row); item < column.end(row) && out.size() < most; ++item) {
      if (!column.has_value(item)) continue;
      if (!is_text) {
        if (!seen.insert(stored_key(column, item, {})).second) continue;
        const Number number = column.number_of(item);
        const bool is_float = column.type == Column::kFloat64 || column.type == Column::kFloat32;
        const bool is_whole = is_float && number.form == Number::kWhole;  // Not as 1e+15, then.
        out.push_back({is_whole ? std::to_string((i64)number.bits) : column.written(item), row});
        continue;
      }
      const Text text = column.text_of(item);
      if (column.zero_is_empty && text == "0") continue;
      if (!marks.empty() && std::none_of(text.begin(), text.end(), [&](u8 c) { return is_mark[c]; }))
        continue;
      if (seen.insert(Digest(text).hash).second) {
        out.push_back({is_iso_time(text) ? canonical_time(text) : std::string(text), row});
      }
    }
  }
  return out;
}

}  // namespace heterps::reader
