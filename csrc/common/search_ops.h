// Arguments of the operations that find each query's best rows, and their per-item logic.
// Every field of an operation is 8 bytes wide, so that no structure has padding.
//
// A matrix product of low precision, whose error is bounded, rules out nearly all rows. The others
// get their exact score, which alone decides. So the result does not depend on that product.
#pragma once

#include "pack.h"
#include "quantized.h"
#include "tiers.h"

namespace heterps {

struct Four {
  float items[4];
};

// Columns from a multiple of four on. Those past the end of the vector are zero.
template <class Element>
HPS_FN Four four_at(const typename Element::Stored* vector, int dim, int column) {
  using Stored = typename Element::Stored;
  Four four = {};
  if (column >= dim) return four;
  if constexpr (kCodeBits<Element> != 0) {
    const Scaling scaling = Scaling::of<Element>(vector, dim);
    const u32 codes = kCodeBits<Element> == 8 ? ((const u32*)vector)[column / 4]
                                              : ((const u16*)vector)[column / 4];
    for (int e = 0; e < 4; ++e) {
      const u32 code = codes >> e * kCodeBits<Element> & Element::kTopCode;
      if (column + e < dim) four.items[e] = scaling.value((float)code);
    }
  } else if (dim % 4 == 0) {
    struct alignas(4 * sizeof(Stored)) Aligned {
      Stored items[4];
    };
    const Aligned stored = *(const Aligned*)(vector + column);
    for (int e = 0; e < 4; ++e) four.items[e] = cast_from<Element>(stored.items[e]);
  } else {
    for (int e = 0; e < 4; ++e) {
      if (column + e < dim) four.items[e] = cast_from<Element>(vector[column + e]);
    }
  }
  return four;
}

// Products of floats are exact in float64, and are added in one order on every device.
template <class Element>
HPS_FN double inner_product(const float* query, const typename Element::Stored* vector, int dim) {
  double sums[4] = {};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int column = 0; column < dim; column += 4) {
    const Four a = four_at<Float32>(query, dim, column), b = four_at<Element>(vector, dim, column);
    for (int e = 0; e < 4; ++e) sums[e] += (double)a.items[e] * b.items[e];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// It is no less than a vector's norm even if the squares have underflowed.
HPS_FN float norm_bound(float sum_of_squares) { return sqrtf(sum_of_squares + 1e-30f); }

HPS_FN float infinity() { return float_of(0x7F800000u); }

// A row that is, or has been, among a query's best so far.
struct alignas(16) Match {
  i64 key;
  float score;

  HPS_FN bool beats(const Match& other) const {
    return (score > other.score) | ((score == other.score) & (key < other.key));
  }
};

// Some of the slots of a table's index, or of a list that stands for it.
struct SearchedRows {
  const TableGroup* group;
  i64 table;
  i64 begin;
  i64 end;
  const Slot* listed;  // If given, slots in place of the index's.
  const void* copies;  // The vectors that their rows number.
};

template <class Element>
struct RowFinder {
  using Stored = typename Element::Stored;
  const Slot* slots;
  const Stored* vectors;
  const i32* places = nullptr;
  const char* records = nullptr;
  i64 record_bytes = 0, width;
  i32 tag;

  HPS_FN RowFinder(const SearchedRows& rows, int dim)
      : slots(rows.listed ? rows.listed : rows.group->slots),
        vectors((const Stored*)(rows.listed ? rows.copies : rows.group->columns[kVector])),
        width(stored_width<Element>(dim)), tag((i32)rows.table + 1) {
    if (const Tiers* tiers = rows.listed ? nullptr : rows.group->tiers) {
      vectors = (const Stored*)tiers->cache->columns[kVector];
      places = cell<i32>(*rows.group, kPlaces, 0);
      records = tiers->records, record_bytes = tiers->record_bytes;
    }
  }

  // None unless the slot has a row of the table, on the device or in host memory.
  HPS_FN const Stored* vector(const Slot& slot) const {
    if (slot.tag != tag) return nullptr;
    const i32 place = places ? places[slot.row] : slot.row;
    if (!places || on_device(place)) return vectors + place * width;
    if (!on_host(place)) return nullptr;
    return (const Stored*)(records + (place - kFirstHostSlot) * record_bytes);
  }
};

struct alignas(16) QueryState {
  Match worst;  // Of the best k so far. Until there are k, any row beats it.
  double norm;  // 1 for a query of zeros.
  i32 is_zero;
  i32 count;  // Of the matches. On a GPU it may pass the capacity.
};

constexpr int kMostSorted = 256;

// It is also the argument of `keep_best`, which cuts each query's matches down to the best k, and
// writes those to `scores` and `keys`. They are in order if k is at most kMostSorted.
struct BestRows {
  const float* queries;
  i64 count;
  i64 k;
  const i64* excluded;         // Ascending for each query.
  const i64* excluded_starts;  // [count + 1], or absent.
  QueryState* states;
  float* cutoffs;  // A row whose product with the normalized query is lower cannot be a match.
  Match* matches;  // [count][capacity]
  i64 capacity;
  float* scores;  // [count][k]
  i64* keys;
  i32* failed;  // For each query, whether it is not finite or has had too many matches.

  HPS_FN bool excludes(i64 query, i64 key) const {
    if (!excluded_starts) return false;
    for (i64 low = excluded_starts[query], high = excluded_starts[query + 1]; low < high;) {
      const i64 middle = (low + high) / 2, there = excluded[middle];
      if (there == key) return true;
      if (there < key) low = middle + 1;
      else high = middle;
    }
    return false;
  }

  // Scores are finite, so that no row looks like an empty place, and none is -0.
  template <class Element>
  HPS_FN Match scored(i64 query, i64 key, const typename Element::Stored* vector, int dim) const {
    if (states[query].is_zero) return {key, 0};  // As an unknown user's is. All rows tie for it.
    const float score = (float)inner_product<Element>(queries + query * dim, vector, dim);
    return {key, fmaxf(fminf(score, kFloatMax), -kFloatMax) + 0.0f};
  }
  HPS_FN bool wants(i64 query, const Match& match) const {
    return match.beats(states[query].worst) && !excludes(query, match.key);
  }

  HPS_FN Match result(i64 query, i64 place) const {
    return {keys[query * k + place], scores[query * k + place]};
  }
  HPS_FN void write_result(i64 query, i64 place, const Match& match) const {
    keys[query * k + place] = match.key, scores[query * k + place] = match.score;
  }

  // The cutoff lies below all that could be rounded to the worst score.
  HPS_FN void set_worst(i64 query, const Match& worst) const {
    const double below = nextafterf(worst.score, -infinity());
    states[query].worst = worst;
    cutoffs[query] = nextafterf((float)(below / states[query].norm), -infinity());
  }
};

struct BeginSearchOp {
  BestRows search;
  i64 filler;        // The key of a place that no row takes.
  void* normalized;  // The queries, as the backend's matrix product takes them.

  // Returns the factor that normalizes the query. It is 0 if that is not finite.
  HPS_FN double begin(i64 query, double sum_of_squares) const {
    const bool finite = sum_of_squares < infinity();
    const double norm = sum_of_squares > 0 ? sqrt(sum_of_squares) : 1;
    search.states[query] = {{0, -infinity()}, norm, sum_of_squares == 0, 0};
    search.cutoffs[query] = finite ? -infinity() : not_a_number();
    search.failed[query] = !finite;
    return finite ? 1 / norm : 0;
  }
  HPS_FN void clear_result(i64 query, i64 place) const {
    search.write_result(query, place, {filler, -infinity()});
  }
};

// Rows as float32, for a CPU's matrix product.
struct RowBlock {
  i64* keys;
  float* values;
  float* norms;
  i64 room;
  i64* filled;  // The count of rows, and the slot at which the next block begins.
};

struct ReadBlockOp {
  SearchedRows rows;
  RowBlock block;
};

struct FilterBlockOp {
  BestRows search;
  RowBlock block;
  const float* products;  // [query][row]
};

}  // namespace heterps
