// What every part of the click-log reader shares: pieces of text, and faults.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace heterps::reader {

using i32 = int32_t;
using i64 = int64_t;
using u8 = uint8_t;
using u64 = uint64_t;
using Text = std::string_view;

struct Span {
  i32 begin, end;
};

// Python has a message for each name.
struct Fault {
  const char* name;
  std::string text = {};  // What was found.
  i64 row = 0;            // Within the block; or a line, before the text has been cut into rows.
  i64 column = 0;
};

inline Text between(const char* begin, const char* end) { return Text(begin, end - begin); }
inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
inline bool is_line_end(char c) { return c == '\n' || c == '\r'; }
inline char lower(char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; }

inline bool take_prefix(Text& text, Text prefix) {
  if (text.substr(0, prefix.size()) != prefix) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline bool take_suffix(Text& text, Text suffix) {
  if (text.size() < suffix.size() || text.substr(text.size() - suffix.size()) != suffix)
    return false;
  text.remove_suffix(suffix.size());
  return true;
}

constexpr Text kNoBreakSpace = "\xc2\xa0";

inline Text trimmed(Text text) {
  // As signed numbers, both white space and the bytes past ASCII are at most a space.
  while (!text.empty() && (int8_t)text.front() <= ' ') {
    if (is_space(text.front()))
      text.remove_prefix(1);
    else if (!take_prefix(text, kNoBreakSpace))
      break;
  }
  while (!text.empty() && (int8_t)text.back() <= ' ') {
    if (is_space(text.back()))
      text.remove_suffix(1);
    else if (!take_suffix(text, kNoBreakSpace))
      break;
  }
  return text;
}

// `word` is in lower case.
inline bool spells(Text text, Text word) {
  if (text.size() != word.size()) return false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (lower(text[i]) != word[i]) return false;
  }
  return true;
}

inline bool is_missing(Text text) {
  if (text.empty()) return true;
  if (text.size() > 4 || is_digit(text[0])) return false;
  for (Text word :
       {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"}) {
    if (text == word) return true;
  }
  return false;
}

}  // namespace heterps::reader
