// Reading rows into pooled or unpooled output.
#include "../common/pull_ops.h"
#include "../common/row.h"
#include "casts.h"
#include "claims.h"
#include "stored_row.h"

namespace heterps::cpu {
namespace {

// Samples are pooled in tiles, feature by feature. A tile's keys then come in long runs, and yet
// its output lies in few enough pages for the TLB.
constexpr i64 kTile = 256;

// Prefetches the rows of some samples, in the order in which their tiles pool them.
template <class Stored, class Width>
class RowsAhead {
 public:
  RowsAhead(const PoolOp& op, Width width, i64 begin, i64 end)
      : op_(op), vectors_(op.vectors<Stored>()), width_(width), tile_(begin), end_(end) {
    for (i64 i = 0; i < kRowsAhead; ++i) advance();
  }

  HPS_FN void advance() {
    while (__builtin_expect(at_ == stop_, 0)) {
      if (feature_ == op_.feature_count) feature_ = 0, tile_ += kTile;
      if (tile_ >= end_) return;
      const i64 first_bag = op_.features[feature_++].source * op_.bags.batch;
      at_ = op_.bags.begin(first_bag + tile_);
      stop_ = op_.bags.begin(first_bag + least(tile_ + kTile, end_));
    }
    const i32 row = op_.row(op_.entry(at_++));
    if (row >= 0) prefetch_row(vectors_ + row * width_, width_);
  }

 private:
  const PoolOp& op_;
  const Stored* vectors_;
  Width width_;
  i64 tile_, end_, feature_ = 0;
  i32 at_ = 0, stop_ = 0;
};

// Adds what a key with no row reads. It is rare, and so kept out of the pooling loop.
template <class Element>
__attribute__((noinline)) void add_initial(const Located& located, i32 entry, float weight, int dim,
                                          float* out) {
  const Table& table = located.group->tables[located.list.tables[entry]];
  if (!table.creates_on_pull()) return;
  const u64 stream = key_stream(table.seed, located.list.keys[entry]);
  for (int c = 0; c < dim; ++c) out[c] += weight * rounded_initial_value<Element>(table, stream, c);
}

template <class Element, class Dim>
void pool_rows(const Context& context, const PoolOp& given, Dim given_dim) {
  using Stored = typename Element::Stored;
  const i64 work = given.bags.begin(given.bags.count) + given.bags.count;
  // Each thread owns whole samples, so that no two write one cache line of the output.
  for_ranges(context, given.bags.batch, work, [&](i64 first_sample, i64 end_sample) {
    const PoolOp op = given;
    const Dim dim = given_dim;
    const Stored* vectors = op.vectors<Stored>();
    auto width = stored_width<Element>(dim);
    RowsAhead<Stored, decltype(width)> ahead(op, width, first_sample, end_sample);
    auto pool_bag = [&](i32 begin, i32 end, bool mean, float* out) {
      const i32 first = begin < end ? op.row(op.entry(begin)) : kPadding;
      if (first == kForeign) return ahead.advance(), false;  // Only in unpooled output.
      i32 at = begin, keys = end - begin;
      auto add = [&](i32 row, auto so_far) {
        const float weight = op.weights ? op.weights[at] : 1.0f;
        for_values<Element>(vectors + row * width, dim,
                            [&](i64 c, float value) { out[c] = so_far(c) + weight * value; });
      };
      if (first >= 0) {  // It saves clearing the output. Adding to 0 still turns -0 into 0.
        ahead.advance();
        add(first, [](i64) { return 0.0f; });
        ++at;
      } else {
        for_columns(dim, [&](i64 c) { out[c] = 0.0f; });
      }
      for (; at < end; ++at) {
        ahead.advance();
        const i32 entry = op.entry(at), row = op.row(entry);
        if (row >= 0) {
          add(row, [&](i64 c) { return out[c]; });
        } else if (row == kPadding) {
          --keys;
        } else if constexpr (kCodeBits<Element> == 0) {
          if (row != kMissing || op.absent != kInitial) continue;
          add_initial<Element>(given.located, entry, op.weights ? op.weights[at] : 1.0f, dim, out);
        }
      }
      if (mean && keys > 1) for_columns(dim, [&](i64 c) { out[c] /= (float)keys; });
      return true;
    };
    alignas(kLineBytes) float unrounded[kMaxDim];
    const bool rounds = op.out.dtype != kOfFloat32;
    for (i64 tile = first_sample; tile < end_sample; tile += kTile) {
      const i64 stop = least(tile + kTile, end_sample);
      for (i64 f = 0; f < op.feature_count; ++f) {
        const Feature feature = op.features[f];
        i64 bag = feature.source * op.bags.batch + tile;
        const bool mean = feature.pooling == kMean;
        for (i64 sample = tile; sample < stop; ++sample, ++bag) {
          const Cell cell = {(i32)sample, feature.column};
          float* out = rounds ? unrounded : op.out.at<Float32>(cell);
          if (!rounds) prefetch_row(out + dim, dim);  // Where the next feature is likely to go.
          if (!pool_bag(op.bags.begin(bag), op.bags.begin(bag + 1), mean, out) || !rounds) continue;
          u16* to = op.out.at<Float16>(cell);
          prefetch_row(to + dim, dim);
          op.out.dtype == kOfFloat16 ? round_row<Float16>(out, dim, to)
                                     : round_row<BFloat16>(out, dim, to);
        }
        if (feature.pooling != kCvm) continue;
        for (i64 sample = tile; sample < stop; ++sample) given.pool_clicks(feature, sample);
      }
    }
  });
}

template <class Element>
void pool(const Context& context, const PoolOp& op) {
  with_dim<std::is_same_v<Element, Float32> || std::is_same_v<Element, Int8>>(
      context.dim, [&](auto dim) { pool_rows<Element>(context, op, dim); });
}

// While one key is probed, the slot of a later key and the row of an earlier one are on their way.
template <class Element>
void look_up(const Context& context, const LookUpOp& given) {
  using Stored = typename Element::Stored;
  const LookUpOp op = given;
  const TableGroup group = *op.group;
  const auto* vectors = (const Stored*)group.columns[kVector];
  const i64 dim = context.dim, width = stored_width<Element>(dim);
  for_ranges(context, op.list.size(), op.list.size(), [&](i64 begin, i64 end) {
    constexpr i64 kRing = 32;
    static_assert(kRing > kAhead);
    i32 rows[kRing];
    for (i64 i = begin - kAhead; i < end + kAhead; ++i) {
      if (i + kAhead < end) prefetch_slot<true>(group, op.list, i + kAhead);
      if (i >= begin && i < end) {
        const i32 row = rows[i % kRing] = find_key(group, op.list.keys[i], op.list.tables[i]).row;
        if (row >= 0 && kCodeBits<Element>) prefetch_row(vectors + row * width, width);
        else if (row >= 0) prefetch<true>(vectors + row * width, width * sizeof(Stored));
      }
      const i64 at = i - kAhead;
      if (at < begin) continue;
      i32 row = rows[at % kRing];
      float* __restrict out = op.values + at * dim;
      op.found[at] = row >= 0;
      if (row < 0) row = op.row_for_missing(op.list.keys[at], op.list.tables[at]);
      if (row >= 0) {
        for_values<Element>(vectors + row * width, dim, [&](i64 c, float x) { out[c] = x; });
      } else {
        for (i64 c = 0; c < dim; ++c) out[c] = 0.0f;
      }
    }
  });
}

void redirect(const Context& context, const RedirectOp& op) { for_items(context, op.count, op); }

void weight_grad(const Context& context, const WeightGradOp& op) {
  for_items(context, op.count, [&](i64 at) {
    if (op.tables[at] < 0) return;
    const float* grad = op.grad.at<Float32>(op.placement.cell(at));
    const float* values = op.values + at * context.dim;
    float dot = 0.0f;
    for (int c = 0; c < context.dim; ++c) dot += grad[c] * values[c];
    op.out[at] = dot / op.placement.divisor(at);
  });
}

}  // namespace

std::optional<Operation> find_pull_operation(const Request& request) {
  HPS_OFFER_BY_READ_ELEMENT(pool)
  HPS_OFFER_BY_READ_ELEMENT(look_up)
  HPS_OFFER(redirect)
  HPS_OFFER(weight_grad)
  return std::nullopt;
}

}  // namespace heterps::cpu
