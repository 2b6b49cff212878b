// Work on encoded samples: cutting batches from them, and their checksum.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "pool.h"
#include "text.h"

namespace heterps::reader {

struct Samples {
  i64 count, features, width;  // `width` is each sample's count of numbers.
  const float *labels, *numbers, *weights;
  const i32* lengths;
  const i64 *starts, *keys;
};

// Sample-major, so that a shuffled batch reads one stretch of memory for each sample.
struct OwnedSamples {
  Buffer<float> labels, numbers, weights;
  Buffer<i32> lengths;
  Buffer<i64> starts{0}, keys;
};

// Feature-major, as heterps.SparseBatch takes it.
struct Batch {
  float *labels, *numbers, *weights;
  i32* lengths;
  i64* keys;
};

// Chosen samples of several parts, which are numbered through all of them.
class Selection {
 public:
  Selection(const std::vector<Samples>& parts, const i64* positions, i64 count) {
    std::vector<i64> ends;
    for (const Samples& part : parts) ends.push_back((ends.empty() ? 0 : ends.back()) + part.count);
    rows_.reserve(count);
    for (i64 i = 0; i < count; ++i) {
      const size_t index = std::upper_bound(ends.begin(), ends.end(), positions[i]) - ends.begin();
      if (positions[i] < 0 || index == parts.size()) throw std::out_of_range("no such sample");
      rows_.push_back({&parts[index], positions[i] - ends[index] + parts[index].count});
    }
    // A loop of its own has many of these scattered reads under way at once.
    for (Row& row : rows_) {
      row.start = row.part->starts[row.index], row.stop = row.part->starts[row.index + 1];
      keys += row.stop - row.start;
    }
  }

  OwnedSamples copy() const {
    OwnedSamples out;
    const auto append = [&](auto& to, const auto* from, i64 start, i64 count, i64 total) {
      to.reserve(total);
      to.resize(to.size() + count);
      std::copy_n(from + start, count, to.data() + to.size() - count);
    };
    const i64 count = rows_.size();
    for (const auto& [part, index, start, stop] : rows_) {
      append(out.labels, part->labels, index, 1, count);
      append(out.numbers, part->numbers, index * part->width, part->width, count * part->width);
      append(out.lengths, part->lengths, index * part->features, part->features,
             count * part->features);
      append(out.keys, part->keys, start, stop - start, keys);
      if (part->weights) append(out.weights, part->weights, start, stop - start, keys);
      out.starts.push_back(out.keys.size());
    }
    return out;
  }

  void copy_to(const Batch& out) const {
    if (rows_.empty()) return;
    const i64 count = rows_.size(), features = rows_[0].part->features,
              width = rows_[0].part->width;
    std::vector<i64> next(features + 1);
    Buffer<i32> lengths(count * features);
    for (i64 i = 0; i < count; ++i) {
      if (i + kAhead < count) {
        const Row& ahead = rows_[i + kAhead];
        fetch(ahead.part->lengths + ahead.index * features, features);
        fetch(ahead.part->numbers + ahead.index * width, width);
        fetch(ahead.part->labels + ahead.index, 1);
      }
      const Row& row = rows_[i];
      out.labels[i] = row.part->labels[row.index];
      std::copy_n(row.part->numbers + row.index * width, width, out.numbers + i * width);
      std::copy_n(row.part->lengths + row.index * features, features, &lengths[i * features]);
      for (i64 f = 0; f < features; ++f) next[f + 1] += lengths[i * features + f];
    }
    for (i64 f = 0; f < features; ++f) next[f + 1] += next[f];

    // Batch sizes are powers of two, so all features' places compete for the same sets of the
    // cache. A tile of samples, taken a feature at a time, writes whole lines.
    for (i64 first = 0; first < count; first += kTile) {
      const i64 tile = std::min(kTile, count - first);
      const i64* from[kTile];
      for (i64 i = 0; i < tile; ++i) from[i] = rows_[first + i].part->keys + rows_[first + i].start;
      for (i64 f = 0; f < features; ++f) {
        if (const i64 ahead = first + kTile + f; f < kTile && ahead < count) {
          const Row& row = rows_[ahead];
          fetch(row.part->keys + row.start, std::min(row.stop - row.start, kFetchedKeys));
        }
        i64 *to = out.keys + next[f], spare = 0;
        for (i64 i = 0; i < tile; ++i) {
          const i32 length = out.lengths[f * count + first + i] =
              lengths[(first + i) * features + f];
          if (out.weights) {
            const Samples& part = *rows_[first + i].part;
            std::copy_n(part.weights + (from[i] - part.keys), length,
                        out.weights + (to - out.keys));
          }
          // Whether a value is missing cannot be predicted, so no branch asks.
          const i64* const sources[] = {&spare, from[i]};
          i64* const targets[] = {&spare, to};
          *targets[length > 0] = *sources[length > 0];
          for (i32 k = 1; k < length; ++k) to[k] = from[i][k];
          to += length, from[i] += length;
        }
        next[f] = to - out.keys;
      }
    }
  }

  i64 keys = 0;

 private:
  static constexpr i64 kAhead = 8, kTile = 32, kFetchedKeys = 64;

  struct Row {
    const Samples* part;
    i64 index, start = 0, stop = 0;
  };

  template <class T>
  static void fetch(const T* values, i64 count) {
    for (i64 i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(values + i);
  }

  Buffer<Row> rows_;
};

// A sum over the samples, each hashed with its number in the log. So it depends neither on blocks
// and ranks, nor on the files' format and order of columns.
inline u64 checksum(const Samples& samples, const i64* numbers) {
  const auto mix = [](u64 state, u64 word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 32;
  };
  const auto bits = [](float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return word;
  };
  u64 sum = 0;
  for (i64 i = 0; i < samples.count; ++i) {
    // Two chains, so that their multiplications overlap.
    u64 keys = mix(1, numbers[i]), rest = mix(2, bits(samples.labels[i]));
    for (i64 k = samples.starts[i]; k < samples.starts[i + 1]; ++k) {
      keys = mix(keys, samples.keys[k]);
      if (samples.weights) rest = mix(rest, bits(samples.weights[k]));
    }
    for (i64 f = 0; f < samples.features; ++f) {
      rest = mix(rest, samples.lengths[i * samples.features + f]);
    }
    for (i64 n = 0; n < samples.width; ++n) {
      rest = mix(rest, bits(samples.numbers[i * samples.width + n]));
    }
    sum += mix(mix(keys, 0), rest);
  }
  return sum;
}

}  // namespace heterps::reader
