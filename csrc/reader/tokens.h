// The formats in which a line is tokens between spaces, each of them a value for some slot.
#pragma once

#include <unordered_map>
#include <vector>

#include "keys.h"

namespace heterps::reader {

enum class Tokens { kLibsvm, kLibffm, kSlotValue, kKeySlot, kMultiSlot };

// Each slot costs a block a number for each row, so a misread file must not have millions.
constexpr size_t kMostSlots = 4096;

// Slot-major. Row r's items of slot s start at bounds[s * (rows + 1) + r].
struct Slots {
  std::vector<std::string> names;
  std::vector<i32> bounds;
  std::vector<Span> spans;
  std::vector<float> weights;
};

class Tokenizer {
 public:
  // `names` are MultiSlot's, in the order of a line.
  Tokenizer(Text data, Tokens format, const std::vector<std::string>& names)
      : data_(data), format_(format) {
    out_.names = names;
  }

  void read(Span record) {
    Text line = data_.substr(record.begin, record.end - record.begin);
    switch (format_) {
      case Tokens::kMultiSlot: read_counted(line); break;
      case Tokens::kSlotValue:
      case Tokens::kKeySlot: read_pairs(line); break;
      default: read_weighted(line);
    }
    ++rows_;
  }

  Slots finish() {
    std::vector<i32>& bounds = out_.bounds;
    bounds.assign(out_.names.size() * (rows_ + 1), 0);
    for (const Item& item : items_) ++bounds[item.slot * (rows_ + 1) + item.row];
    for (size_t i = 1; i < bounds.size(); ++i) bounds[i] += bounds[i - 1];
    out_.spans.resize(items_.size()), out_.weights.resize(items_.size());
    // Each bound is an end now. Filling backwards makes it a start.
    for (auto item = items_.rbegin(); item != items_.rend(); ++item) {
      const i32 place = --bounds[item->slot * (rows_ + 1) + item->row];
      out_.spans[place] = item->span, out_.weights[place] = item->weight;
    }
    return std::move(out_);
  }

 private:
  struct Item {
    i32 slot, row;
    Span span;
    float weight;
  };

  static Text take_token(Text& line) {
    size_t begin = 0;
    while (begin < line.size() && is_space(line[begin])) ++begin;
    size_t end = begin;
    while (end < line.size() && !is_space(line[end])) ++end;
    const Text token = line.substr(begin, end - begin);
    line.remove_prefix(end);
    return token;
  }

  Fault fault(const char* name, Text token) const { return {name, std::string(token), rows_}; }

  // Takes the part before the first colon.
  Text take_part(Text& rest, Text token) const {
    const size_t colon = rest.find(':');
    if (colon == Text::npos || colon == 0) throw fault("bad token", token);
    const Text part = rest.substr(0, colon);
    rest.remove_prefix(colon + 1);
    return part;
  }

  i32 slot_named(Text name) {
    if (name == last_name_) return last_slot_;
    std::string key(name);
    for (char& c : key) c = lower(c);
    const auto [entry, is_new] = slots_.try_emplace(key, (i32)slots_.size());
    if (is_new) out_.names.push_back(key);
    if (slots_.size() > kMostSlots) throw fault("many slots", name);
    last_name_ = name;
    return last_slot_ = entry->second;
  }

  void add(i32 slot, Text value, float weight = 1) {
    const i32 begin = (i32)(value.data() - data_.data());
    items_.push_back({slot, (i32)rows_, {begin, begin + (i32)value.size()}, weight});
  }

  void read_pairs(Text line) {
    for (Text token; !(token = take_token(line)).empty();) {
      Text right = token;
      const Text left = take_part(right, token);
      if (format_ == Tokens::kSlotValue) {
        add(slot_named(left), right);
      } else {
        if (right.empty() || right.find(':') != Text::npos) throw fault("bad token", token);
        add(slot_named(right), left);
      }
    }
  }

  void read_weighted(Text line) {
    Text token = take_token(line);
    if (token.find(':') == Text::npos) {
      add(slot_named("label"), token);
      token = take_token(line);
    }
    for (; !token.empty() && token[0] != '#'; token = take_token(line)) {
      Text rest = token;
      if (take_prefix(rest, "qid:")) {
        add(slot_named("qid"), rest);
        continue;
      }
      const Text slot = format_ == Tokens::kLibffm ? take_part(rest, token) : "features";
      const Text id = take_part(rest, token);
      const Number weight = read_number(rest, '.');
      if (weight.form == Number::kText || weight.grouped || !std::isfinite(weight.value)) {
        throw fault("bad token", token);
      }
      if (weight.value != 0) add(slot_named(slot), id, damped(weight.value));
    }
  }

  void read_counted(Text line) {
    for (size_t slot = 0; slot < out_.names.size(); ++slot) {
      const Text token = take_token(line);
      const Number count = read_number(token, '.');
      if (token.empty()) throw fault("few slots", out_.names[slot]);
      if (count.form != Number::kWhole || count.value < 0) throw fault("bad count", token);
      for (u64 i = 0; i < count.bits; ++i) {
        const Text value = take_token(line);
        if (value.empty()) throw fault("few slots", out_.names[slot]);
        add((i32)slot, value);
      }
    }
    if (const Text more = take_token(line); !more.empty()) throw fault("more slots", more);
  }

  const Text data_;
  const Tokens format_;
  i64 rows_ = 0;
  std::vector<Item> items_;
  std::unordered_map<std::string, i32> slots_;
  Text last_name_;
  i32 last_slot_ = 0;
  Slots out_;
};

}  // namespace heterps::reader
