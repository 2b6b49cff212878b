// Reading rows into pooled or unpooled output.
#include "gather.cuh"

using namespace heterps;

// Some subwarps of a warp take one turn, at some bags of one feature.
struct PoolWork {
  const i32* bag_of;         // Absent if each bag has one key.
  const Feature* by_source;  // All of the batch's features.
  i64 sources;
  i64 share;       // A subwarp's bags if they are short, and else its keys and bags together.
  i64 split_from;  // A feature whose bags have this many keys on average gives each to a block.
  i32* rows;       // If given, it gets each position's row.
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

HPS_FN void write_bag(const PoolOp& op, Cell cell, const Vector& sum) {
  write_output<Output>(op.out.at<Output>(cell), op.out.aligned, sum);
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
      write_bag(op, {sample, feature.column}, sum);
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
    write_bag(op, {first.row + lane, first.column}, sum);
  };
  for_rows<kCopyDepth, kByKey>(op.located.group, op.vectors<Stored>(), place, copies, copy);
}

// The subwarp pools a bag for each lane, from the sample `first` on and before `last`.
template <bool kByKey, int kDepth>
HPS_FN void pool_bags(const PoolOp& op, const PoolWork& work, const Feature& feature, u32 first,
                      u32 last) {
  const u32 sample = first + subwarp_lane(), bags = feature.source * (u32)op.bags.batch;
  Range bag = {(i32)(bags + least(sample, last)), (i32)(bags + least(sample + 1, last))};
  if (!op.bags.has_one_key_each()) bag = {op.bags.offsets[bag.begin], op.bags.offsets[bag.end]};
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
  // Memory takes parts of lines faster if their neighbours come too, so a warp then takes two
  // features side by side. With whole lines, a feature's hot rows stay in the cache if its bags do.
  constexpr bool kBySample = kDim * sizeof(Output::Stored) % 128;
  constexpr u32 kInTurn = kBySample && kSubwarps > 1 ? kSubwarps / 2 : kSubwarps;
  const u32 batch = (u32)op.bags.batch, share = (u32)work.share, features = (u32)op.feature_count;
  const u32 subwarp = grid_thread() / kLanes, turn = subwarp / kInTurn;
  const u32 turns = ceil_div(batch, kInTurn * share);
  if ((grid_thread() - warp_lane()) / kLanes / kInTurn >= turns * features) return;
  const u32 number = kBySample ? turn / features : turn % turns;
  const u32 first = (number * kInTurn + subwarp % kInTurn) * share;
  const Feature feature = op.features[kBySample ? turn % features : turn / turns];
  pool_bags<kByKey, kCopyDepth>(op, work, feature, first, least(first + share, batch));
}

// A block stages a row for each of its subwarps. Wider rows keep a warp busy by themselves.
constexpr int kMostSplitDim = 512, kBlockSubwarps = kBlock / kLanes;

// The whole block pools one bag. Its subwarps load the rows together, and a thread for each column
// then adds them in order of position. So the bits are those that one subwarp would give.
template <bool kByKey>
HPS_FN void pool_split_bag(const PoolOp& op, const PoolWork& work, const Feature& feature,
                           i32 sample) {
  constexpr int kOwnColumns = (kDim + kBlock - 1) / kBlock;
  alignas(16) __shared__ float staged[kBlockSubwarps][kDim];
  const i32 bag = feature.source * (i32)op.bags.batch + sample, subwarp = threadIdx.x / kLanes;
  const i32 end = op.bags.begin(bag + 1);
  auto for_columns = [](auto body) {
    for_each<kOwnColumns>([&](int k) {
      if (const int column = k * kBlock + threadIdx.x; column < kDim) body(k, column);
    });
  };
  float sums[kOwnColumns] = {};
  i32 keys = 0;
  for (i32 first = op.bags.begin(bag); first < end; first += kBlock) {
    const i32 stage_start = first + subwarp_lane() * kBlockSubwarps, at = stage_start + subwarp;
    const Place place = at < end ? place_of<kByKey>(op, work, at) : Place{};
    const float weight = op.weights && place.row != kPadding ? op.weights[at] : 1.0f;
    keys += place.row != kPadding;
    auto add = [&](int lane, i32, auto& values) {
      const float factor = from_subwarp_lane(weight, lane);
      Vector terms;
      for_elements([&](int i, int) { terms[i] = factor * values[i]; });
      __syncthreads();  // The last stage has been added.
      terms.store(staged[subwarp]);
      __syncthreads();
      for_columns([&](int k, int column) {
#pragma unroll 16
        for (int row = 0; row < kBlockSubwarps; ++row) sums[k] += staged[row][column];
      });
    };
    constexpr int kDepth = kByKey ? kCopyDepth : kSumDepth;
    for_rows<kDepth, kByKey>(op.located.group, op.vectors<Stored>(), place, stage_start < end, add);
  }
  const float divisor = feature.pooling == kMean ? max(block_scan(keys).total, 1) : 1;
  Output::Stored* to = op.out.at<Output>({sample, feature.column});
  for_columns([&](int k, int column) { to[column] = cast_to<Output>(sums[k] / divisor); });
}

// Features get blocks in proportion to their keys and bags, and share their bags out among those.
template <bool kByKey>
HPS_FN void pool_long_bags(const PoolOp& op, const PoolWork& work) {
  const u32 batch = (u32)op.bags.batch, sources = (u32)work.sources;
  auto keys_before = [&](u32 source) { return op.bags.bad() ? 0 : op.bags.begin(source * batch); };
  auto first_block = [&](u32 source) {
    return (keys_before(source) + source * batch) / (kBlockSubwarps * (u32)work.share) + source;
  };
  u32 source = 0;
  for (u32 span = sources + 1; span > 1;) {  // The lanes search together.
    span = ceil_div(span, 32u);
    const u32 own = source + warp_lane() * span;
    const u32 begun = __ballot_sync(kWholeWarp, own <= sources && first_block(own) <= blockIdx.x);
    source += (__popc(begun) - 1) * span;
  }
  if (source == sources || work.by_source[source].table < 0) return;
  const Feature feature = work.by_source[source];
  const u32 number = blockIdx.x - first_block(source);
  const u32 blocks = first_block(source + 1) - first_block(source);
  if constexpr (kDim <= kMostSplitDim) {
    if (keys_before(source + 1) - keys_before(source) >= work.split_from * batch) {
      for (u32 sample = number; sample < batch; sample += blocks) {
        pool_split_bag<kByKey>(op, work, feature, sample);
      }
      return;
    }
  }
  const u32 bags = ceil_div(batch, blocks * kBlockSubwarps);
  const u32 start = (number * kBlockSubwarps + threadIdx.x / kLanes) * bags;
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
    grad.load(op.grad.at<Float32>(op.placement.cell((i32)at)), op.grad.aligned);
    values.load(op.values + at * kDim);
    float dot = 0.0f;
    for_elements([&](int i, int) { dot += grad[i] * values[i]; });
    dot = subwarp_sum(dot);
    if (subwarp_lane() == 0) op.out[at] = dot / op.placement.divisor((i32)at);
  });
}
