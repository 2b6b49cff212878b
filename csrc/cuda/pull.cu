// Reading rows into pooled or unpooled output.
#include "gather.cuh"

using namespace heterps;

// A warp takes one turn, at some bags of one feature.
struct PoolWork {
  const i32* bag_of;         // Absent if each bag has one key.
  const Feature* by_source;  // All of the batch's features.
  i64 sources;
  i64 share;  // A subwarp's bags if they are short, and else its keys and bags together.
  i32* rows;  // If given, it gets each position's row.
};

// Only a pool by key serves a source whose missing keys read their initial values, or one with no
// rows and no `inverse`, which has the key of each position.
template <bool kByKey>
HPS_FN Place place_of(const PoolOp& op, const PoolWork& work, i32 position) {
  const Located& located = op.located;
  const i32 entry = op.entry(position);
  if (!kByKey) return {op.row(entry)};
  Place place;
  const bool deduplicated = op.inverse || located.rows;
  if (deduplicated && ((place.row = op.row(entry)) != kMissing || op.absent != kInitial)) {
    return place;
  }
  place.table = located.list.tables[entry], place.key = located.list.keys[entry];
  if (!deduplicated) place.row = find_row(*located.group, place.key, place.table);
  if (work.rows) work.rows[position] = place.row;
  place.is_new = place.row == kMissing && op.absent == kInitial &&
                 located.group->tables[place.table].creates_on_pull();
  return place;
}

struct Range {
  i32 begin, end;
};

// The subwarp pools the feature's bags that lie in a range of positions, apart from empty ones.
template <bool kByKey, int kDepth>
HPS_FN void pool_range(const PoolOp& op, const PoolWork& work, const Feature& feature,
                       Range range) {
  const Stored* vectors = op.vectors<Stored>();
  Vector sum;
  sum.clear();
  i32 keys = 0;
  for (i32 at = range.begin + subwarp_lane(); __any_sync(kWholeWarp, at < range.end);
       at += kLanes) {
    Place place;
    float weight = 1.0f;
    i32 bag = 0;
    bool closes = false;
    if (at < range.end) {
      bag = work.bag_of[at];
      closes = at + 1 == range.end || work.bag_of[at + 1] != bag;
      if (op.weights) weight = op.weights[at];
      place = place_of<kByKey>(op, work, at);
    }
    const u32 closing = __ballot_sync(kWholeWarp, closes);
    auto add = [&](int lane, i32 row, auto& values) {
      const float factor = from_subwarp_lane(weight, lane);
      if (row != kPadding) {
        ++keys;
        for_elements([&](int i, int) { sum[i] += factor * values[i]; });
      }
      const u32 closers = closing & in_each_subwarp(lane);
      if (!closers) return;
      const i32 sample = from_subwarp_lane(bag, lane) - feature.source * (i32)op.bags.batch;
      if (!(closers & subwarp_mask())) return;
      const bool divides = feature.pooling == kMean && keys > 1;
      if (divides) for_elements([&](int i, int) { sum[i] /= (float)keys; });
      write_output(op.out.at({sample, feature.column}), op.out.aligned, sum);
      sum.clear();
      keys = 0;
    };
    for_rows<kDepth, kByKey>(op.located.group, vectors, place, at < range.end, add);
  }
}

// Each lane that `copies` has a bag of one key at most. A subwarp's bags are of consecutive
// samples.
template <bool kByKey>
HPS_FN void copy_bags(const PoolOp& op, const PoolWork& work, Cell first, Range bag, bool copies) {
  const bool filled = copies && bag.begin < bag.end;
  const Place place = filled ? place_of<kByKey>(op, work, bag.begin) : Place{};
  const float weight = filled && op.weights && place.row != kPadding ? op.weights[bag.begin] : 1.0f;
  const u32 writing = __ballot_sync(kWholeWarp, copies && place.row != kForeign) & subwarp_mask();
  auto copy = [&](int lane, i32, auto& values) {
    const float factor = from_subwarp_lane(weight, lane);
    Vector sum;
    for_elements([&](int i, int) { sum[i] = 0.0f + factor * values[i]; });
    if (!(writing & in_each_subwarp(lane))) return;
    write_output(op.out.at({first.row + lane, first.column}), op.out.aligned, sum);
  };
  for_rows<kCopyDepth, kByKey>(op.located.group, op.vectors<Stored>(), place, copies, copy);
}

// The subwarp pools a bag for each lane, from the sample `first` on and before `last`.
template <bool kByKey, int kDepth>
HPS_FN void pool_bags(const PoolOp& op, const PoolWork& work, const Feature& feature, u32 first,
                      u32 last) {
  const u32 sample = first + subwarp_lane(), bags = feature.source * (u32)op.bags.batch;
  Range bag = {op.bags.begin(bags + least(sample, last)),
               op.bags.begin(bags + least(sample + 1, last))};
  if (op.bags.bad()) bag = {};
  const bool pools = __any_sync(kWholeWarp, bag.end - bag.begin > 1);
  const bool copies = sample < last && !(pools && bag.begin < bag.end);
  const Range all = {from_subwarp_lane(bag.begin, 0), from_subwarp_lane(bag.end, kLanes - 1)};
  const Cell cell = {(i32)first, feature.column};
  if (__any_sync(kWholeWarp, copies)) copy_bags<kByKey>(op, work, cell, bag, copies);
  if (pools) pool_range<kByKey, kDepth>(op, work, feature, all);
}

template <bool kByKey>
HPS_FN void pool_short_bags(const PoolOp& op, const PoolWork& work) {
  // Memory takes parts of lines faster if their neighbours come too. With whole lines, a feature's
  // hot rows stay in the cache if its bags do.
  constexpr bool kBySample = kDim % 32;
  const u32 batch = (u32)op.bags.batch, share = (u32)work.share, features = (u32)op.feature_count;
  const u32 turn = grid_thread() / 32, turns = ceil_div(batch, kSubwarps * share);
  if (turn >= turns * features) return;
  const u32 number = kBySample ? turn / features : turn % turns;
  const u32 first = (number * kSubwarps + warp_lane() / kLanes) * share;
  const Feature feature = op.features[kBySample ? turn % features : turn / turns];
  pool_bags<kByKey, kCopyDepth>(op, work, feature, first, least(first + share, batch));
}

// Features get turns in proportion to their keys and bags, and share their bags out among those.
template <bool kByKey>
HPS_FN void pool_long_bags(const PoolOp& op, const PoolWork& work) {
  const u32 batch = (u32)op.bags.batch, sources = (u32)work.sources, turn = grid_thread() / 32;
  auto first_turn = [&](u32 source) {
    const u32 keys = op.bags.bad() ? 0 : op.bags.offsets[source * batch];
    return (keys + source * batch) / (kSubwarps * (u32)work.share) + source;
  };
  u32 source = 0;
  for (u32 span = sources + 1; span > 1;) {  // The lanes search together.
    span = ceil_div(span, 32u);
    const u32 own = source + warp_lane() * span;
    const u32 begun = __ballot_sync(kWholeWarp, own <= sources && first_turn(own) <= turn);
    source += (__popc(begun) - 1) * span;
  }
  if (source == sources || work.by_source[source].table < 0) return;
  const Feature feature = work.by_source[source];
  const u32 number = turn - first_turn(source), turns = first_turn(source + 1) - first_turn(source);
  const u32 bags = ceil_div(batch, turns * kSubwarps);
  const u32 start = (number * kSubwarps + warp_lane() / kLanes) * bags;
  const u32 last = least(start + bags, batch);
  for (u32 first = start; __any_sync(kWholeWarp, first < last); first += kLanes) {
    pool_bags<kByKey, kByKey ? kCopyDepth : kSumDepth>(op, work, feature, first, last);
  }
}

// With no probes or initial values, a pool needs fewer registers.
HPS_KERNEL_FITTING(kLeanGatherBlocks) pool_short(PoolOp op, PoolWork work) {
  follow();
  pool_short_bags<false>(op, work);
}

HPS_KERNEL_FITTING(kLeanGatherBlocks) pool_long(PoolOp op, PoolWork work) {
  follow();
  pool_long_bags<false>(op, work);
}

HPS_KERNEL_FITTING(kGatherBlocks) pool_short_by_key(PoolOp op, PoolWork work) {
  follow();
  pool_short_bags<true>(op, work);
}

HPS_KERNEL_FITTING(kGatherBlocks) pool_long_by_key(PoolOp op, PoolWork work) {
  follow();
  pool_long_bags<true>(op, work);
}

HPS_KERNEL pool_clicks(PoolOp op) {
  for_items(op.bags.batch * op.feature_count, [&](i64 number) {
    op.pool_clicks(op.features[op.bags.feature((i32)number)], op.bags.sample((i32)number));
  });
}

HPS_KERNEL weight_grad(WeightGradOp op) {
  for_items_by_subwarp(op.count, [&](i64 at) {
    if (op.tables[at] < 0) return;
    Vector grad, values;
    grad.load(op.grad.at(op.placement.cell((i32)at)), op.grad.aligned);
    values.load(op.values + at * kDim);
    float dot = 0.0f;
    for_elements([&](int i, int) { dot += grad[i] * values[i]; });
    dot = subwarp_sum(dot);
    if (subwarp_lane() == 0) op.out[at] = dot / op.placement.divisor((i32)at);
  });
}
