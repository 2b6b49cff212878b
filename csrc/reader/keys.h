// The key of an id, and of a number's bucket. Trained models depend on these: they never change.
#pragma once

#include <array>
#include <cfloat>

#include "../common/fnv1a.h"
#include "column.h"

namespace heterps::reader {

enum CharacterClass : u8 { kWordCharacter = 1, kListCharacter = 2 };

constexpr auto kCharacterClasses = [] {
  std::array<u8, 256> classes{};
  for (int c = 'a'; c <= 'z'; ++c)
    classes[c] = classes[c - 'a' + 'A'] = c == 'e' ? 0 : kWordCharacter;
  classes['|'] = classes['^'] = classes['['] = classes['{'] = kListCharacter;
  return classes;
}();

// One pass gives the FNV-1a hash, and tells without a branch whether that is the key.
struct Digest {
  u64 hash = kFnvOffsetBasis;
  u8 classes = 0;

  explicit Digest(Text text) {
    for (u8 c : text) {
      hash = fnv1a(hash, c);
      classes |= kCharacterClasses[c];
    }
  }
};

inline bool may_be_time(Text text) {
  return text.size() >= 19 && text[4] == '-' && text[13] == ':';
}

inline bool is_iso_time(Text text) {
  return may_be_time(text) && is_digit(text[0]) && text[7] == '-' && text[16] == ':';
}

// The shortest of the ways in which programs write one ISO time. UTC is taken for no zone.
inline std::string canonical_time(Text text) {
  const size_t zone_at = std::min(text.find_first_of("Z+-", 19), text.size());
  Text time = text.substr(0, zone_at);
  std::string zone(text.substr(zone_at));
  zone.erase(std::remove(zone.begin(), zone.end(), ':'), zone.end());
  if (zone == "Z" || zone == "+00" || zone == "+0000") zone.clear();
  while (time.size() > 19 && (time.back() == '0' || time.back() == '.')) time.remove_suffix(1);
  if (time.substr(11) == "00:00:00" && zone.empty()) return std::string(time.substr(0, 10));
  return std::string(time).replace(10, 1, " ") + zone;
}

// Which cells are faults, since their keys would part them from the ids that they stand for.
struct Refusals {
  bool formatted = false;    // What a spreadsheet makes of an id: 1.23E+18, 1,234 or #VALUE!.
  bool long_floats = false;  // 9007199254740992.0, which a float64 also makes of the next id.
  bool fractions = false;
};

inline bool is_long_float(const Number& number) {
  const double size = std::abs(number.value);
  return number.decimal && size >= 0x1p53 && size < 0x1p64 &&
         (u64)size == (number.value < 0 ? -number.bits : number.bits);
}

inline i64 text_key(Text text, const Digest& digest, char decimal, Refusals refused) {
  const bool strict = refused.formatted;
  if (is_iso_time(text)) return Digest(canonical_time(text)).hash;
  if (digest.classes & kWordCharacter) {
    if (spells(text, "true")) return 1;
    if (spells(text, "false")) return 0;
    if (strict && text[0] == '#') {
      for (Text error : {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}) {
        if (text == error) throw Fault{"error cell", std::string(text)};
      }
    }
    return digest.hash;
  }
  const Number number = read_number(text, decimal);
  if (number.form == Number::kText || number.code) return digest.hash;
  if (number.form == Number::kWhole && !number.grouped) {
    if (refused.long_floats && is_long_float(number)) throw Fault{"rounded id", std::string(text)};
    return number.bits;
  }
  if (strict && number.form == Number::kRounded) throw Fault{"rounded id", std::string(text)};
  if (strict && (number.form == Number::kAmbiguous || number.grouped || number.decimal == ',')) {
    throw Fault{"formatted id", std::string(text)};
  }
  if (refused.fractions && number.form == Number::kFraction) {
    throw Fault{"fraction", std::string(text)};
  }
  return digest.hash;
}

inline i64 stored_key(const Column& column, i64 item, Refusals refused) {
  const Number number = column.number_of(item);
  if (number.form == Number::kWhole) return number.bits;
  const bool is_rounded = number.form == Number::kRounded;
  if (is_rounded ? refused.formatted : refused.fractions) {
    throw Fault{is_rounded ? "rounded id" : "fraction", column.written(item)};
  }
  return Digest(column.written(item)).hash;
}

inline i64 key_as_written(const Column& column, i64 item) {
  if (column.type != Column::kText) return stored_key(column, item, {});
  const Text text = column.text_of(item);
  return text_key(text, Digest(text), column.decimal, {});
}

// So that a number has one value, whether it was stored as text, float64 or float32.
inline float narrowed(double value) { return (float)std::clamp<double>(value, -FLT_MAX, FLT_MAX); }

// Two buckets for each doubling. The key is the float64's sign, exponent and first bit of fraction,
// so it needs neither statistics of the column nor a logarithm that platforms round differently.
inline i64 bucket_key(float value) {
  const double without_negative_zero = value + 0.0;
  i64 bits;
  memcpy(&bits, &without_negative_zero, sizeof bits);
  return bits >> 51;
}

// A count of thousands would swamp every other feature.
inline float damped(double weight) {
  if (std::abs(weight) <= 1) return (float)weight;
  return (float)std::copysign(1 + std::log(std::abs(weight)), weight);
}

struct Time {
  int hour, weekday;  // Monday is 0.
};

// From YYMMDDHH, in this century.
inline Time time_of(const Column& column, i64 item) {
  const Number number = column.number_of(item);
  const int hour = number.bits % 100, day = number.bits / 100 % 100;
  const int month = number.bits / 10'000 % 100;
  if (number.form != Number::kWhole || number.bits >= 100'000'000 || hour > 23 || day < 1 ||
      day > 31 || month < 1 || month > 12) {
    throw Fault{"bad hour", column.written(item)};
  }
  // Years start in March here, so that a leap day is the last of its year.
  const int year = 2000 + number.bits / 1'000'000 - (month < 3), months = (month + 9) % 12;
  const int days = year + year / 4 - year / 100 + year / 400 + (153 * months + 2) / 5 + day;
  return {hour, (days + 1) % 7};
}

}  // namespace heterps::reader
