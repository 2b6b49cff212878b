// Finding each query's best rows. torch makes the matrix products, between these operations.
#include "../common/search_ops.h"
#include "stored_row.h"

namespace heterps::cpu {
namespace {

// A product is off by less than this share of the row's norm, even where torch has been allowed to
// round both factors to bfloat16.
constexpr float kProductError = 0x1.2p-7f;

void begin_search(const Context& context, const BeginSearchOp& op) {
  const int dim = context.dim;
  for (i64 query = 0; query < op.search.count; ++query) {
    const float* values = op.search.queries + query * dim;
    const double factor = op.begin(query, inner_product<Float32>(values, values, dim));
    float* normalized = (float*)op.normalized + query * dim;
    for (int c = 0; c < dim; ++c) normalized[c] = factor ? values[c] * factor : 0;
    for (i64 place = 0; place < op.search.k; ++place) op.clear_result(query, place);
  }
}

template <class Element>
void read_block(const Context& context, const ReadBlockOp& op) {
  const RowFinder<Element> finder(op.rows, context.dim);
  const RowBlock block = op.block;
  const auto chosen = scratch<Slot>(block.room);
  i64 listed = 0, at = op.rows.begin;
  for (; at < op.rows.end && listed < block.room; ++at) {  // A branch would be mispredicted.
    chosen[listed] = finder.slots[at];
    listed += chosen[listed].tag == finder.tag;
  }
  const auto vectors = scratch<const typename Element::Stored*>(listed);
  i64 count = 0;
  for (i64 i = 0; i < listed; ++i) {
    block.keys[count] = chosen[i].key;
    vectors[count] = finder.vector(chosen[i]);
    count += vectors[count] != nullptr;
  }
  block.filled[0] = count, block.filled[1] = at;
  const i64 dim = context.dim;
  for_ranges(context, count, count * ceil_div<i64>(dim, 16), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch_row(vectors[i + kAhead], finder.width);
      float* values = block.values + i * dim;
      for_values<Element>(vectors[i], dim, [&](i64 c, float value) { values[c] = value; });
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (i64 c = 0; c < dim; ++c) squares += values[c] * values[c];
      block.norms[i] = norm_bound(squares);
    }
  });
}

const auto kIsBetter = [](const Match& a, const Match& b) { return a.beats(b); };

void cut_to_best(const BestRows& search, i64 query) {
  i32& count = search.states[query].count;
  if (count < search.k) return;
  Match* matches = search.matches + query * search.capacity;
  std::nth_element(matches, matches + search.k - 1, matches + count, kIsBetter);
  count = search.k;
  search.set_worst(query, matches[search.k - 1]);
}

void filter_block(const Context& context, const FilterBlockOp& given) {
  constexpr i64 kRun = 64;
  const i64 rows = given.block.filled[0], queries = given.search.count;
  for_ranges(context, queries, queries * rows / 16, [&](i64 begin, i64 end) {
    const auto [search, block, all_products] = given;
    for (i64 query = begin; query < end; ++query) {
      if (search.failed[query]) continue;
      const float *products = all_products + query * rows, *norms = block.norms;
      for (i64 start = 0; start < rows; start += kRun) {
        const i64 stop = least(start + kRun, rows);
        const float cutoff = search.cutoffs[query];
        // It is true of the NaN that an overflow leaves.
        auto may_match = [&](i64 i) { return !(products[i] + kProductError * norms[i] < cutoff); };
        int passing = 0;
        for (i64 i = start; i < stop; ++i) passing += may_match(i);
        for (i64 i = start; passing && i < stop; ++i) {
          if (!may_match(i)) continue;
          const float* vector = block.values + i * context.dim;
          const Match match = search.scored<Float32>(query, block.keys[i], vector, context.dim);
          if (!search.wants(query, match)) continue;
          i32& count = search.states[query].count;
          search.matches[query * search.capacity + count++] = match;
          if (count == search.capacity) cut_to_best(search, query);
        }
      }
    }
  });
}

void keep_best(const Context& context, const BestRows& search) {
  for_ranges(context, search.count, search.count * search.k, [&](i64 begin, i64 end) {
    for (i64 query = begin; query < end; ++query) {
      cut_to_best(search, query);
      Match* matches = search.matches + query * search.capacity;
      const i64 count = search.states[query].count;
      if (search.k <= kMostSorted) std::sort(matches, matches + count, kIsBetter);
      for (i64 place = 0; place < count; ++place) search.write_result(query, place, matches[place]);
    }
  });
}

}  // namespace

std::optional<Operation> find_search_operation(const Request& request) {
  HPS_OFFER(begin_search)
  HPS_OFFER_BY_READ_ELEMENT(read_block)
  HPS_OFFER(filter_block)
  HPS_OFFER(keep_best)
  return std::nullopt;
}

}  // namespace heterps::cpu
