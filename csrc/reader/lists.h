// Lists that are written into one cell, as in a|b, [1, 2] or {a,b}.
#pragma once

#include <vector>

#include "keys.h"

namespace heterps::reader {

// Whether a cell needs a list character to be a list, so that its digest can rule that out.
inline bool parts_usually(Text separators) {
  return std::all_of(separators.begin(), separators.end(),
                     [](u8 c) { return kCharacterClasses[c] == kListCharacter; });
}

// Calls `take` with each item, missing ones too. The text is trimmed, and not empty.
template <class Take>
void for_each_item(Text text, Text separators, Take take) {
  const Text brackets = parts_usually(separators) ? "[{" : "[{(";
  const size_t kind = brackets.find(text.front());
  const bool bracketed = kind != Text::npos && text.size() > 1 && text.back() == "]})"[kind];
  if (bracketed) {
    text = text.substr(1, text.size() - 2);
    // Python's lists have commas, and NumPy's arrays only spaces.
    separators = text.find(',') == Text::npos ? " \n" : ",";
  }
  while (!(text = trimmed(text)).empty()) {
    const bool quoted = bracketed && (text[0] == '\'' || text[0] == '"');
    const size_t from = quoted ? std::min(text.find(text[0], 1), text.size()) : 0;
    const size_t cut = std::min(text.find_first_of(separators, from), text.size());
    const Text item = trimmed(quoted ? text.substr(1, from - 1) : text.substr(0, cut));
    if (bracketed && !quoted && item == "...") throw Fault{"cut list", "..."};
    take(item);
    text.remove_prefix(std::min(cut + 1, text.size()));
  }
}

struct Items {
  std::vector<Span> spans;
  std::vector<i32> bounds = {0};
};

// The items of a column of text that has one cell in each row.
inline Items part_cells(const Column& column, i64 rows, Text separators) {
  Items out;
  for (i64 row = 0; row < rows; ++row) {
    try {
      if (column.has_value(row)) {
        for_each_item(column.text_of(row), separators, [&](Text item) {
          const i32 begin = (i32)(item.data() - column.text);
          out.spans.push_back({begin, begin + (i32)item.size()});
        });
      }
    } catch (Fault& fault) {
      fault.row = row;
      throw;
    }
    out.bounds.push_back((i32)out.spans.size());
  }
  return out;
}

}  // namespace heterps::reader
