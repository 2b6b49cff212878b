// Counts what a column holds, for the guesses of its kind and of its decimal mark.
#pragma once

#include <map>

#include "column.h"

namespace heterps::reader {

// A decimal with a unit, or an accountant's negative one: $3.90, 3,9 kg, 12.5%, (1.5) or 1.5-.
inline bool is_formatted_number(Text text) {
  const size_t first = text.find_first_of("0123456789"), last = text.find_last_of("0123456789");
  if (first > 4 || text.size() - last > 5) return false;
  const Text before = text.substr(0, first), after = text.substr(last + 1);
  const auto is_letter = [](char c) { return lower(c) >= 'a' && lower(c) <= 'z'; };
  // Letters before the number or touching it make a name, such as iOS 14.2 or 1.2b.
  if (std::any_of(before.begin(), before.end(), is_letter)) return false;
  if (!after.empty() && is_letter(after[0])) return false;
  return read_number(text.substr(first, last + 1 - first), '.').decimal;
}

inline std::map<std::string, i64> profile(const Column& column, i64 rows, Text separators) {
  i64 values = 0, numbers = 0, fractions = 0, points = 0, commas = 0, bracketed = 0, formatted = 0,
      width = 0;
  i64 labels[4] = {}, holding[256] = {};
  for (i64 row = 0; row < rows; ++row) {
    width = std::max(width, column.end(row) - column.begin(row));
    for (i64 item = column.begin(row); item < column.end(row); ++item) {
      if (!column.has_value(item)) continue;
      const Number number = column.number_of(item);
      ++values;
      numbers += number.form != Number::kText && !number.code;
      fractions += number.form == Number::kAmbiguous || number.form == Number::kFraction;
      points += number.proof == '.', commas += number.proof == ',';
      ++labels[1 + label_of(column, item)];
      if (column.type != Column::kText || column.bounds) continue;
      const Text text = column.text_of(item);
      formatted += number.form == Number::kText && text.front() != '[' && text.front() != '{' &&
                 is_formatted_number(text);
      bracketed += (text.front() == '[' && text.back() == ']') ||
                   (text.front() == '{' && text.back() == '}');
      for (char mark : separators) holding[(u8)mark] += text.find(mark) != Text::npos;
    }
  }
  std::map<std::string, i64> counts{
      {"values", values},  {"numbers", numbers},      {"fractions", fractions},
      {"points", points},  {"commas", commas},        {"bracketed", bracketed},
      {"width", width},    {"minus ones", labels[0]}, {"zeros", labels[1]},
      {"ones", labels[2]}, {"formatted", formatted}};
  for (char mark : separators) counts[std::string(1, mark)] = holding[(u8)mark];
  return counts;
}

}  // namespace heterps::reader
