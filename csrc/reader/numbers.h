// Numbers as programs and spreadsheets write them.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text.h"

namespace heterps::reader {

struct Number {
  enum Form : u8 {
    kText,   // Not a number.
    kWhole,  // From -2^63 to 2^64 - 1, with all its digits.
    kFraction,
    kRounded,    // Whole, but its last digits are lost, as in 1.23E+18.
    kHuge,       // Whole, and past 64 bits.
    kAmbiguous,  // 1,234 where the decimal mark is not known.
  };
  Form form = kText;
  char decimal = 0;       // The mark before its fraction.
  char proof = 0;         // The decimal mark that its writer must use, if it shows that.
  bool grouped = false;   // It has marks between thousands.
  bool doubtful = false;  // 1.234, taken for a decimal although the mark is not known.
  bool code = false;      // It may as well be an id: 1234e567 or 192.168.100.200.
  u64 bits = 0;           // Of a whole number.
  double value = 0;
};

namespace detail {

constexpr int kMostDigits = 400;  // A float64 in full has at most 309 before its point.
constexpr u64 kExactInDouble = u64{1} << 53;

// The digits, and the marks that lie between them.
struct Mantissa {
  char digits[kMostDigits + 16];  // The exponent is put after them.
  int count = 0, marks = 0;
  char first_mark = 0, last_mark = 0;
  int first_at = 0, last_at = 0;

  // Of several marks, all but the last must be alike, and have three digits after them.
  bool take(Text& text) {
    while (!text.empty()) {
      if (is_digit(text[0])) {
        if (count == kMostDigits) return false;
        digits[count++] = text[0];
        text.remove_prefix(1);
      } else if (const char mark = take_mark(text)) {
        if (!marks++)
          first_mark = mark, first_at = count;
        else if (last_mark != first_mark || count - last_at != 3)
          return false;
        last_mark = mark, last_at = count;
      } else {
        break;
      }
    }
    return count > 0;
  }

  static char take_mark(Text& text) {
    if (take_prefix(text, ".")) return '.';
    if (take_prefix(text, ",")) return ',';
    for (Text gap :
         {Text(" "), Text("'"), kNoBreakSpace, Text("\xe2\x80\xaf"), Text("\xe2\x80\x99")}) {
      if (take_prefix(text, gap)) return ' ';
    }
    return 0;
  }

  bool starts_as_grouped() const { return first_at >= 1 && first_at <= 3 && digits[0] != '0'; }
};

inline char other_mark(char mark) { return mark == '.' ? ',' : mark == ',' ? '.' : 0; }

// Decides whether the last mark is a decimal one. Returns false if the marks make no number.
inline bool read_marks(const Mantissa& m, char known, bool has_exponent, Number& number) {
  if (!m.marks) return true;
  const bool may_group = m.starts_as_grouped() && !has_exponent;
  const bool may_all_group = may_group && m.last_mark == m.first_mark && m.count - m.last_at == 3;
  if (may_all_group && (m.marks > 1 || m.last_mark == ' ')) {
    number.grouped = true;
    number.code = m.last_mark == '.' && m.marks == 3;
    number.proof = number.code ? 0 : other_mark(m.last_mark);
  } else if (may_all_group) {
    number.grouped = known == other_mark(m.last_mark);
    number.decimal = number.grouped ? 0 : m.last_mark;
    number.doubtful = !other_mark(known);
  } else {
    number.grouped = m.marks > 1;
    if (m.last_mark == ' ' || (number.grouped && (!may_group || m.last_mark == m.first_mark))) {
      return false;
    }
    number.decimal = number.proof = m.last_mark;
  }
  return true;
}

inline Number read_any_number(Text text, char known) {
  Number number;
  const bool negative = take_prefix(text, "-") || take_prefix(text, "\xe2\x88\x92");
  if (!negative) take_prefix(text, "+");
  Mantissa m;
  if (!m.take(text)) return {};

  const bool has_exponent = !text.empty(), is_small_e = has_exponent && text[0] == 'e';
  int exponent = 0;
  if (has_exponent) {
    if (!take_prefix(text, "e") && !take_prefix(text, "E")) return {};
    const bool shrinks = take_prefix(text, "-"), is_signed = shrinks || take_prefix(text, "+");
    if (text.empty() || !std::all_of(text.begin(), text.end(), is_digit)) return {};
    for (char c : text) exponent = std::min(10 * exponent + c - '0', 99999);
    if (shrinks) exponent = -exponent;
    number.code = !is_signed && !m.marks;
  }
  if (!read_marks(m, known, has_exponent, number)) return {};
  if (number.doubtful && (number.decimal == ',' || known == '?')) return {Number::kAmbiguous};

  const int point = (number.decimal ? m.last_at : m.count) + exponent;
  m.digits[m.count] = 'e';
  const char* end = std::to_chars(m.digits + m.count + 1, std::end(m.digits), point - m.count).ptr;
  if (std::from_chars(m.digits, end, number.value).ec != std::errc()) {
    number.value = point > 0 ? INFINITY : 0;
  }
  if (negative) number.value = -number.value;

  number.form = Number::kWhole;
  for (int i = std::max(point, 0); i < m.count; ++i) {
    if (m.digits[i] != '0') number.form = Number::kFraction;
  }
  if (number.form == Number::kFraction) return number;
  for (int i = 0; i < std::min(point, kMostDigits); ++i) {
    if (__builtin_mul_overflow(number.bits, 10, &number.bits) ||
        __builtin_add_overflow(number.bits, i < m.count ? m.digits[i] - '0' : 0, &number.bits)) {
      number.form = Number::kHuge;
      break;
    }
  }
  if (negative && number.bits > u64{1} << 63) number.form = Number::kHuge;
  // R writes exactly 100000 as 1e+05, wherever that is shorter. Spreadsheets have a capital E.
  const bool is_from_r = is_small_e && point <= 11 && m.count + m.marks + 4 < point;
  const bool is_short = point > m.count && !is_from_r;
  if (has_exponent && (is_short || number.form == Number::kHuge || number.bits > kExactInDouble)) {
    number.form = Number::kRounded;
  }
  if (negative) number.bits = -number.bits;
  return number;
}

}  // namespace detail

inline Number whole_number(u64 bits, double value) {
  Number number{Number::kWhole};
  number.bits = bits, number.value = value;
  return number;
}

// For text of nothing else, and too short to overflow.
inline bool read_digits(Text text, u64& bits) {
  if (text.empty() || text.size() > 19) return false;
  bool all = true;
  for (char c : text) all &= is_digit(c), bits = 10 * bits + (c - '0');
  return all;
}

// `known` is the writer's decimal mark. It matters only to the likes of 1,234 and 1.234. With 0 the
// first of these is ambiguous, and with '?' both are.
inline Number read_number(Text text, char known) {
  u64 bits = 0;
  return read_digits(text, bits) ? whole_number(bits, (double)bits)
                                 : detail::read_any_number(text, known);
}

// `exact` is the first size at which its type skips whole numbers.
inline Number stored_number(double value, double exact) {
  if (value == std::floor(value) && std::abs(value) < exact) return whole_number((i64)value, value);
  Number number{value == std::floor(value) ? Number::kRounded : Number::kFraction};
  number.value = value;
  return number;
}

}  // namespace heterps::reader
