// Sums each unique key's gradients, in an order that depends on that key's occurrences alone.
//
// A warp's subwarps go round together, so that they share each instruction. One that has nothing to
// do has an empty range, or an id below 0.
#pragma once

#include "output.cuh"
#include "pieces.cuh"
#include "wait.cuh"

namespace heterps {

struct ReduceScratch {
  Pieces pieces;
  float* partials;  // [part][kDim]
};

template <bool kScaled, bool kAligned>
struct Terms {
  using Grad = GradShare<kAligned>;
  // The gradients that a subwarp loads before it uses the first. More would cost resident warps.
  static constexpr int kBytes = sizeof(Grad);
  static constexpr int kDepth = kBytes <= 16 ? 4 : kBytes <= (kAligned ? 64 : 32) ? 2 : 1;

  const ReduceOp& op;

  struct Term {
    const Output::Stored* grad;
    float scale;

    HPS_FN Term of_lane(int lane) const {
      return {from_subwarp_lane(grad, lane), kScaled ? from_subwarp_lane(scale, lane) : 1.0f};
    }
  };

  HPS_FN Term term(i32 at, i32 end) const {
    if (at >= end) return {};
    return {op.grad.at<Output>(op.segments.cells[at]), kScaled ? op.segments.scale(at) : 1.0f};
  }

  // Adds the first `count` of kCount terms, in order.
  template <int kCount, class Each>
  HPS_FN void add(i32 count, Each each, Vector& sum) const {
    Grad grads[kCount] = {};
    float scales[kCount];
    for_each<kCount>([&](int k) {
      const Term next = each(k);
      scales[k] = next.scale;
      if (k < count) grads[k].load(next.grad);
    });
    for_each<kCount>([&](int k) {
      if (k < count) for_elements([&](int i, int) { sum[i] += scales[k] * grads[k][i]; });
    });
  }

  // Each lane fetches some of the cells, so that the subwarp waits for those but once in a while.
  HPS_FN void add_piece(i32 begin, i32 end, Vector& sum) const {
    constexpr int kHeld = kLanes >= 32 ? 1 : kLanes >= 8 ? 2 : 4;
    for (i32 at = begin; __any_sync(kWholeWarp, at < end); at += kHeld * kLanes) {
      Term held[kHeld];
      for_each<kHeld>([&](int h) { held[h] = term(at + subwarp_lane() * kHeld + h, end); });
      constexpr int kStep = kHeld > kDepth ? kHeld : kDepth;
      static_assert(kHeld * kLanes % kStep == 0, "");
#pragma unroll 1
      for (int done = 0; done < kHeld * kLanes && __any_sync(kWholeWarp, at + done < end);
           done += kStep) {
        for_each<kStep / kDepth>([&](int round) {
          const int first = round * kDepth;
          auto each = [&](int k) {
            return held[(first + k) % kHeld].of_lane((done + first + k) / kHeld);
          };
          add<kDepth>(end - at - done - first, each, sum);
        });
      }
    }
  }

  HPS_FN void add_short(Term first, i32 begin, i32 end, Vector& sum) const {
    if (!__any_sync(kWholeWarp, end - begin > 1)) {
      return add<1>(end - begin, [&](int) { return first; }, sum);
    }
    constexpr int kCount = kShort < kDepth ? kShort : kDepth;
    for (i32 at = begin; __any_sync(kWholeWarp, at < end); at += kCount) {
      add<kCount>(end - at, [&](int k) { return term(at + k, end); }, sum);
    }
  }
};

// Adds `count` partial sums that other blocks wrote during this launch, hence the loads from L2.
HPS_FN void sum_partials(const float* partials, i64 stride, i32 count, Vector& sum) {
  constexpr int kDepth = kLaneFloats <= 4 ? 4 : kLaneFloats <= 8 ? 2 : 1;
  sum.clear();
  for (i32 at = 0; at < count; at += kDepth) {
    Vector parts[kDepth] = {};
    for_each<kDepth>([&](int k) {
      if (at + k < count) parts[k].load_from_l2(partials + (at + k) * stride * kDim);
    });
    for_each<kDepth>([&](int k) {
      if (at + k < count) for_elements([&](int i, int) { sum[i] += parts[k][i]; });
    });
  }
}

// Carries the sum of the part at `item` up its segment's tree. At each node the last subwarp to
// arrive adds the children in order and goes on, so no subwarp waits. True for the subwarp at the
// root.
HPS_FN bool climb(const ReduceScratch& scratch, i32 item, const Piece& piece, Vector& sum) {
  const i32 first = item - piece.index;
  const i32 pieces = piece.index + ceil_div(piece.segment_end - piece.begin, kPiece);
  float* partials = scratch.partials + (i64)first * kDim;
  bool climbing = piece.id >= 0;
  i32 index = piece.index;
  for (i32 level = 0, stride = 1; __any_sync(kWholeWarp, climbing && stride < pieces);
       ++level, stride *= kFanIn) {
    const i32 lead = index & -(stride * kFanIn);
    const i32 children = climbing ? least(kFanIn, ceil_div(pieces - lead, stride)) : 0;
    if (children > 1) sum.store(partials + (i64)index * kDim);
    fence();  // Each lane's part must be visible before the subwarp's arrival is.
    __syncwarp();
    // Nodes that share a lead differ in level, and each spans more pieces than its level.
    u32* arrivals = scratch.pieces.arrivals + first + lead + level;
    const u32 last = children - 1;  // The count wraps back to 0 after it.
    const u32 before =
        children > 1 && subwarp_lane() == 0 ? increment_acquiring(arrivals, last) : 0;
    climbing = from_subwarp_lane(before, 0) == last;
    __syncwarp();  // The children's sums must be read after their arrivals, by all lanes.
    if (climbing && children > 1) {
      sum_partials(partials + (i64)lead * kDim, stride, children, sum);
      index = lead;
    }
  }
  return climbing;
}

// A subwarp's lanes fetch the cells and rows of this many short segments at once, unless that would
// leave fewer turns than there are warps running. The grid has about this many times more.
constexpr int kMostShare = 8, kSpareWarps = 8;

// The stretch of turns that this block takes, of which the first `pieces` hold only pieces. With
// wide rows, those mostly wait for the cache and the others for memory, so the two kinds run side
// by side. The pieces still end early, so that their trees finish behind the rest.
HPS_FN u32 stretch_number(u32 pieces, u32 stretches) {
  const u32 block = blockIdx.x, mixed = max(stretches - stretches / 7, pieces);
  if (kDim < 64 || block >= mixed) return block;
  const u32 before = block * pieces / mixed;
  return (block + 1) * pieces / mixed > before ? before : pieces + block - before;
}

// A Sink takes the sums. target(id) is what one lane can fetch for a key, and of_lane passes that
// on. open(target) starts the subwarp's loads, which are in flight while the sum is made.
template <class Sink, class Terms>
HPS_FN void sum_all(const ReduceOp& op, const ReduceScratch& scratch, const Sink& sink,
                    const Terms& terms) {
  const i32 parts = scratch.pieces.counts[0], wholes = scratch.pieces.counts[1];
  const i32 keys = (i32)op.target.list.size(), subwarp = warp_lane() / kLanes;
  const i32 warps = gridDim.x * kWarps;
  const i32 running = warps * kSubwarps / kSpareWarps;
  const i32 share = max(least(keys / running, least(kLanes, kMostShare)), 1);
  // A warp takes turns: at a piece for each subwarp, or at `share` keys for each. A block has a
  // stretch of turns, and blocks start in order, so the gradients of a few features at a time are
  // in use, and can stay in the cache.
  const i32 part_turns = ceil_div(parts, kSubwarps);
  const i32 piece_turns = part_turns + ceil_div(wholes, kSubwarps);
  const i32 turns = piece_turns + ceil_div(keys, kSubwarps * share);
  const i32 stretch = ceil_div(max(turns, 1), warps) * kWarps;
  const i32 number = stretch_number(piece_turns / stretch, ceil_div(turns, stretch));
  const i32 last = least(turns, (number + 1) * stretch);
  i32 turn = number * stretch + block_warp();
  Vector sum;
  for (; turn < least(last, piece_turns); turn += kWarps) {
    const bool whole = turn >= part_turns;
    const i32 item = (whole ? turn - part_turns : turn) * kSubwarps + subwarp;
    const Piece* list = whole ? scratch.pieces.wholes : scratch.pieces.parts;
    const Piece piece = item < (whole ? wholes : parts) ? list[item] : Piece{kPadding};
    sum.clear();
    terms.add_piece(piece.begin, least(piece.begin + kPiece, piece.segment_end), sum);
    const bool done = whole ? piece.id >= 0 : climb(scratch, item, piece, sum);
    if (!__any_sync(kWholeWarp, done)) continue;
    auto opened = sink.open(sink.target(done ? piece.id : kPadding));
    sink.take(opened, piece.id, sum);
  }
  for (; turn < last; turn += kWarps) {
    const i32 base = (turn - piece_turns) * kSubwarps * share + subwarp;
    const i32 id = base + subwarp_lane() * kSubwarps;
    const bool listed = subwarp_lane() < share && id < keys;
    const i32 begin = listed ? op.segments.starts[id] : 0;
    i32 end = listed ? op.segments.starts[id + 1] : 0;
    auto target = sink.target(listed ? id : kPadding);
    if (end - begin > kShort) end = begin, target = sink.target(kPadding);
    const auto first = terms.term(begin, end);
#pragma unroll 1
    for (int lane = 0; lane < share; ++lane) {
      const i32 lane_begin = from_subwarp_lane(begin, lane);
      const i32 lane_end = from_subwarp_lane(end, lane);
      if (!__any_sync(kWholeWarp, lane_begin < lane_end)) continue;
      auto opened = sink.open(target.of_lane(lane));
      sum.clear();
      terms.add_short(first.of_lane(lane), lane_begin, lane_end, sum);
      sink.take(opened, base + lane * kSubwarps, sum);
    }
  }
}

template <class Sink>
HPS_FN void reduce_segments(const ReduceOp& op, const ReduceScratch& scratch, const Sink& sink) {
  if (!op.grad.aligned && kWidth > 1) return sum_all(op, scratch, sink, Terms<true, false>{op});
  if (op.segments.scaled()) return sum_all(op, scratch, sink, Terms<true, true>{op});
  sum_all(op, scratch, sink, Terms<false, true>{op});
}

}  // namespace heterps
