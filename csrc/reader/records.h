// Cuts text into records: lines, or in CSV several lines if a quoted field has line ends.
#pragma once

#include "delimited.h"

namespace heterps::reader {

struct RecordFormat {
  char delimiter;    // 0 if quotes mean nothing.
  bool keeps_empty;  // Whether a line of bare delimiters is a record.
  bool has_comments;
  i64 most_bytes, most_records;
};

struct Records {
  std::vector<Span> spans;
  std::vector<i64> lines;
  i64 used = 0;  // The bytes after these belong to later records.
  i64 next_line = 0, first_blank = 0;
};

inline bool is_blank(Text line, const RecordFormat& how) {
  // Spreadsheets save an empty row as its delimiters.
  const size_t first = line.find_first_not_of(how.keeps_empty ? " \x1a" : " \t,;|\"\x1a");
  return first == Text::npos || (how.has_comments && line[first] == '#');
}

// Null if a quote is open at the limit.
inline const char* end_of_quoted_record(const char* at, const char* limit, char delimiter) {
  for (;; ++at) {
    at = read_field(at, limit, delimiter).end;
    if (!at || at == limit || is_line_end(*at)) return at;
  }
}

// Finds the same byte again and again at the cost of one pass in all.
class Finder {
 public:
  Finder(Text data, char byte) : limit_(data.data() + data.size()), byte_(byte) {}

  const char* from(const char* at) {
    if (!found_ || found_ < at) found_ = (const char*)memchr(at, byte_, limit_ - at);
    return found_ = found_ ? found_ : limit_;
  }

 private:
  const char *found_ = nullptr, *limit_;
  char byte_;
};

// `data` starts at `line`. Unless it `is_last`, a record that may go on is left.
inline Records cut_records(Text data, i64 line, bool is_last, const RecordFormat& how) {
  Records out;
  const char *const begin = data.data(), *const limit = begin + data.size(), *at = begin;
  Finder feeds(data, '\n'), returns(data, '\r'), quotes(data, '"'), nuls(data, '\0');
  while (at < limit && (i64)out.spans.size() < how.most_records) {
    const char *const line_end = std::min(feeds.from(at), returns.from(at)), *end = line_end;
    if (nuls.from(at) < end) throw Fault{"nul", {}, line};
    if (end - at > how.most_bytes) throw Fault{"long line", {}, line};
    if (how.delimiter && quotes.from(at) < end) {
      end = end_of_quoted_record(at, limit, how.delimiter);
      if ((end ? end : limit) - at > how.most_bytes || (!end && is_last)) {
        throw Fault{"open quote", {}, line};
      }
    }
    if (!is_last && (!end || end == limit || (*end == '\r' && end + 1 == limit))) break;
    if (!is_blank(between(at, end), how)) {
      out.spans.push_back({(i32)(at - begin), (i32)(end - begin)});
      out.lines.push_back(line);
    } else if (!out.first_blank) {
      out.first_blank = line;
    }
    line += 1 + (end == line_end ? 0 : count_line_ends(between(at, end)));
    at = end + (end < limit) + (end + 1 < limit && end[0] == '\r' && end[1] == '\n');
  }
  out.used = at - begin, out.next_line = line;
  return out;
}

}  // namespace heterps::reader
