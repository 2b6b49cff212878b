// Reading rows into pooled or unpooled output.
#include "team.cuh"

using namespace heterps;

// Output is written once and not read here, so it should not push hot rows out of the cache.
HPS_FN void write_output(const Matrix<float>& out, Cell cell, const Vector& values) {
  float* to = out.at(cell);
  if constexpr (kWidth == 4) {
    if (out.aligned) {
      return for_chunks([&](int i, int column) {
        const float4 chunk = {values[i], values[i + 1], values[i + 2], values[i + 3]};
        __stcs((float4*)(to + column), chunk);
      });
    }
  }
  values.store(to, false);
}

// One key of a bag. Reaching its row takes a chain of dependent loads, so the lanes of a team each
// follow one chain, and then pass the results round.
struct Term {
  i32 entry, row;
  float weight;

  static HPS_FN Term at(const PoolOp& op, i32 position, i32 end) {
    const i32 entry = position < end ? op.entry(position) : kPadding;
    return {entry, op.row(entry), position < end && op.weights ? op.weights[position] : 1.0f};
  }
  HPS_FN Term of_lane(int lane) const {
    return {from_team_lane(entry, lane), from_team_lane(row, lane), from_team_lane(weight, lane)};
  }
};

HPS_FN void add_term(Term term, const Share<Stored>& values, Vector& sum) {
  if (term.row == kPadding) return;
  for_elements([&](int i, int) { sum[i] += term.weight * Element::load(values[i]); });
}

// The team pools one bag, with kKeys rows in flight.
template <int kKeys, bool kUnborn>
HPS_FN void pool_bag(const PoolOp& op, const Stored* vectors, i32 begin, i32 end, bool mean,
                     Cell cell) {
  constexpr int kHeld = (kKeys + kLanes - 1) / kLanes;  // Terms that a lane holds.
  Vector sum;
  sum.clear();
  i32 keys = 0;
  for (i32 at = begin; at < end; at += kHeld * kLanes) {
    Term held[kHeld];
#pragma unroll
    for (int h = 0; h < kHeld; ++h) held[h] = Term::at(op, at + h * kLanes + team_lane(), end);
#pragma unroll 1
    for (int done = 0; done < least(kHeld * kLanes, end - at); done += kKeys) {
      Term terms[kKeys];
      Share<Stored> values[kKeys];
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        terms[k] = held[k / kLanes].of_lane(done + k % kLanes);
        load_row(op, vectors, terms[k].entry, terms[k].row, kUnborn, values[k]);
      }
      if (terms[0].row == kForeign) return;
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        keys += terms[k].row != kPadding;
        add_term(terms[k], values[k], sum);
      }
    }
  }
  if (mean && keys > 1) for_elements([&](int i, int) { sum[i] /= (float)keys; });
  write_output(op.out, cell, sum);
}

struct Bag {
  i32 begin, end, mean;
  Cell cell;

  // Bags go feature by feature, so that neighbours have similar lengths and share hot rows.
  static HPS_FN Bag number(const PoolOp& op, u32 number) {
    const Feature feature = op.features[op.bags.feature(number)];
    const i32 sample = op.bags.sample(number), bag = feature.source * (i32)op.bags.batch + sample;
    const bool mean = feature.pooling == kMean;
    return {op.bags.begin(bag), op.bags.begin(bag + 1), mean, {sample, feature.column}};
  }
};

template <int kKeys, bool kUnborn>
HPS_FN void pool_by_team(const PoolOp& op) {
  const Stored* vectors = op.vectors<Stored>();
  for_items_by_team(op.bags.batch * op.feature_count, [&](u32 number) {
    const Bag bag = Bag::number(op, number);
    pool_bag<kKeys, kUnborn>(op, vectors, bag.begin, bag.end, bag.mean, bag.cell);
  });
}

constexpr int kLongBlocks = kLean ? 6 : 1;

HPS_KERNEL_FITTING(kLongBlocks) pool_long(PoolOp op) { pool_by_team<kDepth, false>(op); }
HPS_KERNEL pool_unborn(PoolOp op) { pool_by_team<1, true>(op); }

HPS_KERNEL pool_cvm(PoolOp op) {
  pool_by_team<kDepth, false>(op);
  for_items(op.bags.batch * op.feature_count, [&](i64 number) {
    op.pool_clicks(op.features[op.bags.feature((i32)number)], op.bags.sample((i32)number));
  });
}

// Each lane finds one bag's first row. The team copies the bags that have no second key, several
// at a time, and then pools the others one by one.
HPS_KERNEL pool_short(PoolOp op) {
  constexpr int kBags = kDepth < kLanes ? kDepth : kLanes;
  const Stored* vectors = op.vectors<Stored>();
  const i64 count = op.bags.batch * op.feature_count;
  for_items_by_warp(count, [&](i64 number) {
    const Bag own = number < count ? Bag::number(op, (u32)number) : Bag{};
    const bool longer = own.end - own.begin > 1;
    const Term first =
        number < count && !longer ? Term::at(op, own.begin, own.end) : Term{0, kForeign, 1.0f};
    auto cell_of = [&](int lane) {
      return Cell{from_team_lane(own.cell.row, lane), from_team_lane(own.cell.column, lane)};
    };
#pragma unroll 1
    for (int done = 0; done < kLanes; done += kBags) {
      Term terms[kBags];
      Share<Stored> values[kBags];
#pragma unroll
      for (int b = 0; b < kBags; ++b) {
        terms[b] = first.of_lane(done + b);
        load_row(op, vectors, terms[b].entry, terms[b].row, false, values[b]);
      }
#pragma unroll
      for (int b = 0; b < kBags; ++b) {
        const Cell cell = cell_of(done + b);
        Vector sum;
        sum.clear();
        add_term(terms[b], values[b], sum);
        if (terms[b].row != kForeign) write_output(op.out, cell, sum);
      }
    }
    for (u32 rest = __ballot_sync(kWholeWarp, longer) & team_mask(); rest; rest &= rest - 1) {
      const int lane = (__ffs(rest) - 1) % kLanes;
      pool_bag<(kDepth + 1) / 2, false>(op, vectors, from_team_lane(own.begin, lane),
                                        from_team_lane(own.end, lane),
                                        from_team_lane(own.mean, lane), cell_of(lane));
    }
  });
}

// A team's lanes all probe for its key, which costs the loads of one.
HPS_KERNEL look_up(LookUpOp op) {
  const Store store = *op.store;
  for_items_by_team(op.list.size(), [&](i64 i) {
    const i32 row = find_key(store, op.list.keys[i], op.list.tables[i]).row;
    Share<Stored> stored;
    stored.clear();
    if (row >= 0) stored.load((const Stored*)store.columns[kVector] + (i64)row * kDim);
    Vector values;
    for_elements([&](int e, int) { values[e] = Element::load(stored[e]); });
    values.store(op.values + i * kDim);
    if (team_lane() == 0) op.found[i] = row >= 0;
  });
}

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
