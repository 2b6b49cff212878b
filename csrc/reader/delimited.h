// The fields of a row of CSV.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "text.h"

namespace heterps::reader {

struct Field {
  Text text;
  const char* end;  // At the delimiter or line end after it. Null if its quote is not closed.
  bool quoted = false;
  bool stray = false;  // Text follows the closing quote, so the quotes are part of the field.
};

inline Field read_field(const char* begin, const char* limit, char delimiter) {
  const auto run_on = [&](const char* at) {
    while (at < limit && *at != delimiter && !is_line_end(*at)) ++at;
    return at;
  };
  const char* open = begin;
  while (open < limit && *open == ' ') ++open;
  if (open == limit || *open != '"') {
    const char* end = run_on(open);
    return {between(open, end), end};
  }
  const char* close = open + 1;
  for (;; close += 2) {
    close = (const char*)memchr(close, '"', limit - close);
    if (!close) return {between(open, limit), nullptr};
    if (close + 1 == limit || close[1] != '"') break;
  }
  const char* end = run_on(close + 1);
  if (!trimmed(between(close + 1, end)).empty()) return {between(open, end), end, false, true};
  return {between(open + 1, close), end, true};
}

inline i64 count_line_ends(Text text) {
  i64 count = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    count += text[i] == '\n' || (text[i] == '\r' && text.substr(i + 1, 1) != "\n");
  }
  return count;
}

// Writes a quoted field's text with each "" as ", and returns its length.
inline size_t unescape(Text text, char* out) {
  size_t length = 0;
  for (size_t i = 0; i < text.size(); i += 1 + (text[i] == '"')) out[length++] = text[i];
  return length;
}

// For looking at a file's first lines. An open quote takes the rest.
inline std::vector<std::string> split_line(Text line, char delimiter) {
  std::vector<std::string> fields;
  for (const char *at = line.data(), *limit = at + line.size();;) {
    const Field field = read_field(at, limit, delimiter);
    std::string& text = fields.emplace_back(field.text);
    if (field.quoted) text.resize(unescape(field.text, text.data()));
    if (!field.end || field.end == limit) return fields;
    at = field.end + 1;
  }
}

class Splitter {
 public:
  // A row needs `width` fields. Any more must be empty.
  Splitter(Text data, char delimiter, i64 width, Text header)
      : data_(data), header_(header), delimiter_(delimiter), width_(width) {}

  // `fields` has room for `width` of them.
  void split(Span record, i64 row, Span* fields) {
    const char *at = data_.data() + record.begin, *limit = data_.data() + record.end;
    Text whole = between(at, limit);
    take_prefix(whole, "\xef\xbb\xbf");
    if (whole == header_ && !whole.empty()) throw Fault{"header", {}, row};
    i64 count = 0, filled = 0;
    if (!memchr(at, '"', limit - at)) {
      count = find_delimiters(record, fields);
      if (count == width_ - 1) {
        fields[count].end = record.end, fields[0].begin = record.begin;
        for (i64 i = 1; i < width_; ++i) fields[i].begin = fields[i - 1].end + 1;
        return;
      }
      count = 0;
    }
    for (bool more = true; more; ++count) {
      const Field field = read_field(at, limit, delimiter_);
      if (!field.end || swallows_rows(field)) throw Fault{"open quote", {}, row};
      if (count < width_) fields[count] = span_of(field);
      if (!trimmed(field.text).empty()) filled = count + 1;
      more = field.end < limit, at = field.end + more;
    }
    if (count < width_ || filled > width_) throw Fault{"ragged", {}, row, count};
  }

  // What the spans point into, if any field had an escaped quote. Otherwise empty.
  std::vector<u8> rewritten;

 private:
  // Ends a field at each, and returns how many there are; or `width_`, if there are more.
  i64 find_delimiters(Span record, Span* fields) const {
    constexpr u64 kEachByte = 0x0101010101010101, kLowBits = 0x7f * kEachByte;
    const u64 pattern = (u8)delimiter_ * kEachByte;
    i64 count = 0;
    // One bit for each of 64 bytes, so that the loop over delimiters seldom ends.
    for (i32 start = record.begin; start < record.end; start += 64) {
      const i32 length = std::min(record.end - start, 64);
      u64 words[8] = {}, found = 0;
      if (start + 64 <= (i64)data_.size())
        memcpy(words, data_.data() + start, 64);
      else
        memcpy(words, data_.data() + start, length);
      for (int i = 0; i < 8; ++i) {
        const u64 word = words[i] ^ pattern;
        const u64 zeros = ~(((word & kLowBits) + kLowBits) | word | kLowBits);  // Each has 0x80.
        found |= (zeros >> 7) * 0x0102040810204080 >> 56 << 8 * i;
      }
      for (found &= ~u64{0} >> (64 - length); found; found &= found - 1) {
        if (count == width_) return count;
        fields[count++].end = start + __builtin_ctzll(found);
      }
    }
    return count;
  }

  // Two stray quotes make one field of the rows between them, with all those rows' delimiters.
  bool swallows_rows(const Field& field) const {
    if (!field.quoted && !field.stray) return false;
    i64 line_ends = 0;  // Those of lines that are not blank.
    bool is_blank = false;
    for (char c : field.text) {
      line_ends += is_line_end(c) && !is_blank;
      is_blank = is_line_end(c) || (is_blank && c == ' ');
    }
    if (!line_ends) return false;
    const i64 delimiters = std::count(field.text.begin(), field.text.end(), delimiter_);
    return field.stray || delimiters >= line_ends * (width_ - 1);
  }

  Span span_of(const Field& field) {
    const i32 begin = (i32)(field.text.data() - data_.data());
    size_t length = field.text.size();
    if (field.quoted && field.text.find('"') != Text::npos) {
      if (rewritten.empty()) rewritten.assign(data_.begin(), data_.end());
      length = unescape(field.text, (char*)rewritten.data() + begin);
    }
    return {begin, begin + (i32)length};
  }

  const Text data_, header_;
  const char delimiter_;
  const i64 width_;
};

}  // namespace heterps::reader
