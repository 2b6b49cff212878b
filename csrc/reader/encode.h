// From columns of cells to samples: a label, numbers, and a bag of keys for each feature.
#pragma once

#include <optional>
#include <vector>

#include "lists.h"
#include "plain.h"
#include "samples.h"

namespace heterps::reader {

struct Feature {
  enum Kind : u8 { kIds, kNumber, kCount, kHour, kWeekday };
  Kind kind;
  Column column;
  std::string separators;  // Any of these parts ids. If there are any, so do brackets.
  Refusals refused;
  i32 item, width;  // A number's place among those of its cell, and how many that may have.
};

struct Label {
  Column column;
  std::optional<double> positive_from;
  std::vector<i64> positive_keys;  // If there are any, all other values mean no click.
};

struct Encoded : OwnedSamples {
  i64 first_zero = -1, first_minus_one = -1;  // The rows of these labels.
};

class Encoder {
 public:
  Encoder(const Label& label, const std::vector<Feature>& features, bool weighted)
      : label_(label), features_(features), weighted_(weighted) {}

  // A fault's column is the feature's place, or -1 for the label.
  Encoded run(i64 rows) {
    const i64 count = features_.size();
    out_.lengths.resize(rows * count);
    out_.numbers.resize(rows * std::count_if(features_.begin(), features_.end(), is_number));
    out_.labels.reserve(rows), out_.starts.reserve(rows + 1);
    next_number_ = out_.numbers.data();
    make_room(count_items(rows) + count);
    std::vector<Plain> plain(kTile * count, kNotPlain);
    for (i64 first = 0; first < rows; first += kTile) {
      const i64 tile = std::min(kTile, rows - first);
      for (i64 f = 0; f < count && !weighted_; ++f) {
        const Feature& feature = features_[f];
        if (feature.kind == Feature::kIds) {
          const bool is_usual = parts_usually(feature.separators);
          read_plain<false>(feature.column, is_usual, first, tile, &plain[f], count);
        } else if (is_number(feature) && feature.item == 0) {
          read_plain<true>(feature.column, true, first, tile, &plain[f], count);
        }
      }
      for (i64 i = 0; i < tile; ++i) add_row(first + i, plain.data() + i * count);
    }
    out_.keys.resize(keys_), out_.weights.resize(weighted_ ? keys_ : 0);
    return std::move(out_);
  }

 private:
  static constexpr i64 kTile = 64;

  void add_row(i64 row, const Plain* plain) {
    const i64 count = features_.size();
    i32* const lengths = out_.lengths.data() + row * count;
    i64 place = -1;
    try {
      out_.labels.push_back(label_.column.type == Column::kAbsent ? 0 : read_label(row));
      make_room(count);
      for (place = 0; place < count; ++place) {
        const Feature& feature = features_[place];
        const i64 before = keys_;
        if (plain[place].length != Plain::kNotPlain) {
          out_.keys[before] = plain[place].key;  // If there is none, the next takes its place.
          keys_ = before + (lengths[place] = plain[place].length);
          if (feature.kind != Feature::kIds) *next_number_++ = plain[place].number;
          continue;
        }
        feature.kind == Feature::kIds ? add_bag(feature, row) : add_single(feature, row);
        lengths[place] = (i32)(keys_ - before);
        make_room(count);
      }
    } catch (Fault& fault) {
      fault.row = row, fault.column = place;
      throw;
    }
    out_.starts.push_back(keys_);
  }

  void make_room(i64 more) {
    if (keys_ + more <= (i64)out_.keys.size()) return;
    out_.keys.resize(std::max(keys_ + more, 2 * keys_));
    if (weighted_) out_.weights.resize(out_.keys.size());
  }

  static bool is_number(const Feature& feature) {
    return feature.kind == Feature::kNumber || feature.kind == Feature::kCount;
  }

  i64 count_items(i64 rows) const {
    i64 items = 0;
    for (const Feature& feature : features_) {
      const Column& column = feature.column;
      items += feature.kind == Feature::kIds ? column.begin(rows) - column.begin(0) : rows;
    }
    return items;
  }

  float read_label(i64 row) {
    const Column& column = label_.column;
    const i64 item = column.begin(row);
    if (column.end(row) > item + 1) throw Fault{"many labels", column.written(item)};
    if (column.end(row) == item || !column.has_value(item)) throw Fault{"no label"};
    if (label_.positive_from) {
      return finite_number(column, item, false) >= narrowed(*label_.positive_from);
    }
    if (const auto& keys = label_.positive_keys; !keys.empty()) {
      return std::count(keys.begin(), keys.end(), key_as_written(column, item)) > 0;
    }
    const int label = label_of(column, item, column.number_of(item));
    if (label == kNoLabel) throw Fault{"bad label", column.written(item)};
    if (label == 0 && out_.first_zero < 0) out_.first_zero = row;
    if (label == -1 && out_.first_minus_one < 0) out_.first_minus_one = row;
    return label == 1;
  }

  static float finite_number(const Column& column, i64 item, bool is_count) {
    const Number number = column.number_of(item);
    if (number.form == Number::kAmbiguous || (is_count && number.doubtful)) {
      throw Fault{"ambiguous number", column.written(item)};
    }
    if (number.form == Number::kText || !std::isfinite(number.value)) {
      throw Fault{"bad number", column.written(item)};
    }
    return narrowed(number.value);
  }

  void add(i64 key, float weight = 1) {
    make_room(1);
    if (weighted_) out_.weights[keys_] = weight;
    out_.keys[keys_++] = key;
  }

  void add_single(const Feature& feature, i64 row) {
    const Column& column = feature.column;
    const i64 item = column.begin(row) + feature.item, end = column.end(row);
    if (end - column.begin(row) > feature.width) {
      throw Fault{"many numbers", column.written(end - 1)};
    }
    const bool present = item < end && column.has_value(item);
    if (is_number(feature)) {
      const bool is_count = feature.kind == Feature::kCount;
      const float number = *next_number_++ = present ? finite_number(column, item, is_count) : NAN;
      if (present) add(bucket_key(number));
    } else if (present) {
      const Time time = time_of(column, item);
      add(feature.kind == Feature::kHour ? time.hour : time.weekday);
    }
  }

  void add_bag(const Feature& feature, i64 row) {
    const Column& column = feature.column;
    for (i64 item = column.begin(row), end = column.end(row); item < end; ++item) {
      if (column.is_null(item)) continue;
      const float weight = column.weights ? column.weights[item] : 1;
      if (column.type != Column::kText) {
        add(stored_key(column, item, feature.refused), weight);
        continue;
      }
      const Text text = column.text_of(item);
      if (is_missing(text) || (column.zero_is_empty && text == "0")) continue;
      const Digest digest(text);
      // The items of a list that the format itself has parted are not parted again.
      if (column.bounds || !may_be_list(feature, digest)) {
        add(text_key(text, digest, column.decimal, feature.refused), weight);
      } else {
        for_each_item(text, feature.separators, [&](Text id) {
          if (!is_missing(id)) add(text_key(id, Digest(id), column.decimal, feature.refused));
        });
      }
    }
  }

  static bool may_be_list(const Feature& feature, const Digest& digest) {
    if (feature.separators.empty()) return false;
    return digest.classes & kListCharacter || !parts_usually(feature.separators);
  }

  const Label& label_;
  const std::vector<Feature>& features_;
  const bool weighted_;
  Encoded out_;
  i64 keys_ = 0;  // Those of out_.keys that are written.
  float* next_number_ = nullptr;
};

}  // namespace heterps::reader
