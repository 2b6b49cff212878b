// Binary cells as a text file would have them, so that an id has one key in both.
#pragma once

#include <vector>

#include "column.h"

namespace heterps::reader {

// Whether the bytes have the structure of UTF-8, and no control character but white space.
inline bool is_text(Text bytes) {
  int owed = 0;
  for (u8 c : bytes) {
    if (((c & 0xc0) == 0x80) != (owed > 0)) return false;
    if ((c < ' ' && !is_space(c)) || c == 0x7f || c == 0xc0 || c == 0xc1 || c > 0xf4) return false;
    owed = owed ? owed - 1 : (c >= 0xc0) + (c >= 0xe0) + (c >= 0xf0);
  }
  return !owed;
}

struct Texts {
  std::vector<u8> text;
  std::vector<Span> spans;
};

// Bytes become hexadecimal, and sixteen of them a UUID. Text stays as it is, unless most cells are
// bytes: then it is bytes too, which look like text by chance.
inline Texts spell_binary(const Column& column, i64 items) {
  const auto bytes_of = [&](i64 item) {
    return column.is_null(item) ? Text() : column.whole_text_of(item);
  };
  i64 lead_of_text = 0;
  for (i64 item = 0; item < items; ++item) {
    if (const Text bytes = bytes_of(item); !bytes.empty()) lead_of_text += is_text(bytes) ? 1 : -1;
  }
  Texts out;
  for (i64 item = 0; item < items; ++item) {
    const Text bytes = bytes_of(item);
    const i32 begin = (i32)out.text.size();
    if (out.text.size() + 3 * bytes.size() > INT32_MAX) throw Fault{"huge cells"};
    if (lead_of_text >= 0 && is_text(bytes)) {
      out.text.insert(out.text.end(), bytes.begin(), bytes.end());
    } else {
      for (size_t i = 0; i < bytes.size(); ++i) {
        if (bytes.size() == 16 && i >= 4 && i <= 10 && i % 2 == 0) out.text.push_back('-');
        for (int shift : {4, 0}) out.text.push_back("0123456789abcdef"[(u8)bytes[i] >> shift & 15]);
      }
    }
    out.spans.push_back({begin, (i32)out.text.size()});
  }
  return out;
}

}  // namespace heterps::reader
