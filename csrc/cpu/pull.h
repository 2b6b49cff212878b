// Reading rows into pooled or unpooled output.
#pragma once

#include "../common/row.h"
#include "../common/store_ops.h"
#include "index.h"

namespace heterps::cpu {

template <class Element>
void pool_bag(const PoolOp& op, const typename Element::Stored* vectors, int dim,
              const Feature& feature, i32 sample) {
  using Stored = typename Element::Stored;
  const i64 bag = feature.source * op.bags.batch + sample;
  const i32 begin = op.bags.begin(bag), end = op.bags.begin(bag + 1);
  const i32 last = op.bags.begin(op.bags.count);
  if (begin < end && op.row(op.entry(begin)) == kForeign) return;
  float* __restrict out = op.out.at({sample, feature.column});
  for (int c = 0; c < dim; ++c) out[c] = 0.0f;
  i32 keys = 0;
  for (i32 at = begin; at < end; ++at) {
    if (at + kAhead < last) {
      const i32 next = op.row(op.entry(at + kAhead));
      if (next >= 0) prefetch(vectors + (i64)next * dim, dim * sizeof(Stored));
    }
    const i32 entry = op.entry(at), row = op.row(entry);
    const float weight = op.weights ? op.weights[at] : 1.0f;
    keys += row != kPadding;
    if (row >= 0) {
      const Stored* vector = vectors + (i64)row * dim;
      for (int c = 0; c < dim; ++c) out[c] += weight * Element::load(vector[c]);
    } else if (row == kMissing && op.absent == kInitial) {
      const Table& table = op.source.store->tables[op.source.list.tables[entry]];
      if (!table.creates_on_pull()) continue;
      const u64 stream = key_stream(table.seed, op.source.list.keys[entry]);
      for (int c = 0; c < dim; ++c) out[c] += weight * unborn_value<Element>(table, stream, c);
    }
  }
  if (feature.pooling == kMean && keys > 1) {
    for (int c = 0; c < dim; ++c) out[c] /= (float)keys;
  }
}

template <class Element>
void pool(const Context& context, const PoolOp& op) {
  const auto* vectors = op.vectors<typename Element::Stored>();
  const i64 batch = op.bags.batch;
  const i64 work = op.bags.begin(op.bags.count) + op.bags.count;
  // Each thread owns whole samples, so that no two write one cache line of the output.
  for_ranges(context, batch, work, [&](i64 begin, i64 end) {
    for (i64 f = 0; f < op.feature_count; ++f) {
      for (i64 sample = begin; sample < end; ++sample) {
        if (sample + kAhead < end) {
          prefetch(op.out.at({(i32)(sample + kAhead), op.features[f].column}), 4 * context.dim);
        }
        pool_bag<Element>(op, vectors, context.dim, op.features[f], sample);
        op.pool_clicks(op.features[f], sample);
      }
    }
  });
}

// While one key is probed, the slot of a later key and the row of an earlier one are on their way.
template <class Element>
void look_up(const Context& context, const LookUpOp& given) {
  using Stored = typename Element::Stored;
  const LookUpOp op = given;
  const Store store = *op.store;
  const auto* vectors = (const Stored*)store.columns[kVector];
  const i64 dim = context.dim;
  for_ranges(context, op.list.size(), op.list.size(), [&](i64 begin, i64 end) {
    constexpr i64 kRing = 32;
    static_assert(kRing > kAhead);
    i32 rows[kRing];
    for (i64 i = begin - kAhead; i < end + kAhead; ++i) {
      if (i + kAhead < end) prefetch_slot<true>(store, op.list, i + kAhead);
      if (i >= begin && i < end) {
        const i32 row = rows[i % kRing] = find_key(store, op.list.keys[i], op.list.tables[i]).row;
        if (row >= 0) prefetch<true>(vectors + row * dim, dim * sizeof(Stored));
      }
      const i64 at = i - kAhead;
      if (at < begin) continue;
      const i32 row = rows[at % kRing];
      float* __restrict out = op.values + at * dim;
      if ((op.found[at] = row >= 0)) {
        const Stored* __restrict vector = vectors + row * dim;
        for (i64 c = 0; c < dim; ++c) out[c] = Element::load(vector[c]);
      } else {
        for (i64 c = 0; c < dim; ++c) out[c] = 0.0f;
      }
    }
  });
}

inline void weight_grad(const Context& context, const WeightGradOp& op) {
  for_items(context, op.count, [&](i64 at) {
    if (op.tables[at] < 0) return;
    const float* grad = op.grad.at(op.placement.cell(at));
    const float* values = op.values + at * context.dim;
    float dot = 0.0f;
    for (int c = 0; c < context.dim; ++c) dot += grad[c] * values[c];
    op.out[at] = dot / op.placement.divisor(at);
  });
}

}  // namespace heterps::cpu
