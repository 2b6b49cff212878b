// Reading rows into pooled or unpooled output.
#include "team.cuh"

using namespace heterps;

// Output is written once and not read here, so it should not push hot rows out of the cache.
HPS_FN void write_output(const Matrix<float>& out, Cell cell, const Vector& values) {
  float* to = out.at(cell);
  if constexpr (kWidth == 4) {
    if (out.aligned) {
      return for_chunks([&](int i, int column) {
        __stcs((float4*)(to + column), float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
      });
    }
  }
  values.store(to, false);
}

HPS_FN void load_unborn(const PoolOp& op, i32 entry, Share<Stored>& values) {
  const Table& table = op.source.store->tables[op.source.list.tables[entry]];
  if (table.frozen) return;
  const u64 stream = key_stream(table.seed, op.source.list.keys[entry]);
  for_elements([&](int i, int column) {
    values[i] = Element::nearest(initial_value(table, stream, column));
  });
}

// A team pools kBags neighbouring samples of one feature together, kKeys keys of each at a time,
// so that it has kBags * kKeys rows in flight whether bags are short or long.
template <int kBags, int kKeys, bool kUnborn>
HPS_FN void pool_bags(const PoolOp& op, const Stored* vectors, const Feature feature, i32 sample) {
  const i32 batch = (i32)op.bags.batch, first_bag = feature.source * batch;
  i32 edges[kBags + 1], keys[kBags], longest = 0;
  bool foreign[kBags];
  Vector sums[kBags];
#pragma unroll
  for (int b = 0; b <= kBags; ++b) edges[b] = op.bags.begin(first_bag + least(sample + b, batch));
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    longest = max(longest, edges[b + 1] - edges[b]);
    keys[b] = 0;
    foreign[b] = false;
    sums[b].clear();
  }

  for (i32 done = 0; done < longest; done += kKeys) {
    constexpr int kRows = kBags * kKeys;
    i32 entries[kRows], rows[kRows];
    float weights[kRows];
    Share<Stored> values[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const i32 at = edges[r / kKeys] + done + r % kKeys;
      const bool present = at < edges[r / kKeys + 1];
      entries[r] = present ? op.entry(at) : kPadding;
      weights[r] = present && op.weights ? op.weights[at] : 1.0f;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = op.row(entries[r]);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      values[r].clear();
      if (rows[r] >= 0) values[r].load(vectors + (i64)rows[r] * kDim);
      if (kUnborn && rows[r] == kMissing) load_unborn(op, entries[r], values[r]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int b = r / kKeys;
      foreign[b] |= rows[r] == kForeign;
      if (rows[r] == kPadding) continue;
      ++keys[b];
      for_elements([&](int i, int) { sums[b][i] += weights[r] * Element::load(values[r][i]); });
    }
  }

#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    if (sample + b >= batch || foreign[b]) continue;
    if (feature.mean && keys[b] > 1) for_elements([&](int i, int) { sums[b][i] /= (float)keys[b]; });
    write_output(op.out, {sample + b, feature.column}, sums[b]);
  }
}

template <int kBags, int kKeys, bool kUnborn>
HPS_FN void pool(const PoolOp& op) {
  const Stored* vectors = (const Stored*)op.source.store->columns[kVector];
  const u32 groups = ceil_div<u32>(op.bags.batch, kBags), features = op.feature_count;
  // Narrow rows of short bags go sample by sample, so that a warp writes whole lines. The others
  // go feature by feature, so that neighbouring teams have bags of similar length.
  constexpr bool kBySample = kBags > 1 && kDim < 32;
  for_items_by_team((i64)groups * features, [&](u32 item) {
    const u32 feature = kBySample ? item % features : item / groups;
    const u32 group = kBySample ? item / features : item % groups;
    pool_bags<kBags, kKeys, kUnborn>(op, vectors, op.features[feature], group * kBags);
  });
}

HPS_KERNEL pool_short(PoolOp op) { pool<kDepth, 1, false>(op); }
HPS_KERNEL pool_long(PoolOp op) { pool<1, kDepth, false>(op); }
HPS_KERNEL pool_unborn(PoolOp op) { pool<1, 1, true>(op); }

HPS_KERNEL weight_grad(WeightGradOp op) {
  for_items_by_team(op.count, [&](i64 at) {
    if (op.tables[at] < 0) return;
    Vector grad, values;
    grad.load(op.grad.at(op.placement.cell((i32)at)), op.grad.aligned);
    values.load(op.values + at * kDim);
    float dot = 0.0f;
    for_elements([&](int i, int) { dot += grad[i] * values[i]; });
    dot = team_sum(dot);
    if (team_lane() == 0) op.out[at] = dot / op.placement.divisor((i32)at);
  });
}
