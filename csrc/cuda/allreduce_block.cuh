// The thread block that takes one span of an allreduce.
#pragma once

#include "../common/allreduce_ops.h"
#include "wait.cuh"

namespace heterps {

// Blocks wait for their peers, so all must be resident, with those of any rank that shares the GPU.
// heterps/backend/allreduce_ops.py counts on this many for each multiprocessor.
constexpr int kAllreduceBlocksFitting = 3;

struct ThreadBlock {
  const AllreduceOp& op;
  const i64 channel = blockIdx.x;
  const i64 turn = op.turns[channel];
  i64 round = op.meeting.rounds[channel];
  // Another block may raise a fault as this one starts, so its threads agree only at a meeting.
  bool failed = *op.meeting.fault.word;

  template <class Body>
  HPS_FN void each(int count, Body body) const {
    for (int j = threadIdx.x; j < count; j += kBlock) body(j);
  }

  // Several loads are in flight before the first store. A sum is several by itself.
  template <class Load, class Store>
  HPS_FN void move(int count, Load load, Store store) const {
    using Item = decltype(load(0));
    constexpr int kDepth = depth((Item*)nullptr);
    for (int j = threadIdx.x; j < count; j += kDepth * kBlock) {
      Item items[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (j + d * kBlock < count) items[d] = load(j + d * kBlock);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (j + d * kBlock < count) store(j + d * kBlock, items[d]);
      }
    }
  }

  template <class Find>
  HPS_FN void check(int count, Find find_fault) {
    each(count, [&](int i) { note(find_fault(i)); });
  }

  // A thread for each peer. After a fault, both rows of signals tell of it, whichever a late peer
  // comes to read.
  HPS_FN bool meet() {
    const Meeting& meeting = op.meeting;
    const i64 peer = threadIdx.x;
    const bool speaks = peer < meeting.count && peer != meeting.own;
    const auto announce = [&](Signal mine) {
      if (speaks) store_release(meeting.word(channel, peer, meeting.own, mine), mine.bits);
    };
    if (!__syncthreads_or(failed)) {
      const Signal mine = meeting.signal(++round, 0);
      announce(mine);
      __syncwarp();  // Every signal leaves before any thread starts to spin.
      if (speaks) note(wait_for(meeting, channel, peer, mine));
      if (!__syncthreads_or(failed)) return true;
    }
    const i64 fault = *(volatile i64*)meeting.fault.word;
    for (int row = 0; row < 2; ++row) announce(meeting.signal(row, fault));
    if (peer == 0) op.seal_fault(meeting.signal(0, fault));
    return false;
  }

  // Block 0 also switches the areas of the channels that this call does not use.
  HPS_FN void leave() const {
    if (threadIdx.x == 0) op.meeting.rounds[channel] = round;
    if (op.steps != kOneShot) return;
    if (threadIdx.x == 0) op.turns[channel] = !turn;
    each(channel ? 0 : op.channels - gridDim.x, [&](int i) { op.turns[gridDim.x + i] = !turn; });
  }

 private:
  static constexpr __device__ int depth(Pack*) { return 4; }
  static constexpr __device__ int depth(void*) { return HPS_RANKS > 4 ? 1 : 2; }

  HPS_FN void note(i64 found) {
    op.meeting.report(found);
    failed |= found != 0;
  }
};

}  // namespace heterps
