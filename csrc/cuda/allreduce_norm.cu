// Adding to a residual and taking its RMS norm: after an allreduce in the same kernel, or alone.
#include "../common/norm.h"
#include "allreduce_block.cuh"

using namespace heterps;

using Element = HPS_ELEMENT;
using Sum = Values<Element>;

// A row stays in the registers of a warp, or of the whole block if it is too long for that.
constexpr int kRowPacks = (HPS_DIM + Sum::kCount - 1) / Sum::kCount;
constexpr int kRowThreads = kRowPacks <= 128 ? 32 : kBlock, kRowsAtOnce = kBlock / kRowThreads;
constexpr int kHeld = (kRowPacks + kRowThreads - 1) / kRowThreads;

// Every thread gets the same bits.
HPS_FN float row_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kWholeWarp, x, distance);
  if (kRowThreads == 32) return x;
  __shared__ float warp_sums[kWarps];
  __syncthreads();  // An earlier call may still be reading warp_sums.
  if (warp_lane() == 0) warp_sums[block_warp()] = x;
  __syncthreads();
  x = 0;
  for (const float warp_sum : warp_sums) x += warp_sum;
  return x;
}

template <class Body>
HPS_FN void for_held(Body body) {
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const int pack = held * kRowThreads + threadIdx.x % kRowThreads;
    if ((held + 1) * kRowThreads <= kRowPacks || pack < kRowPacks) body(held, pack);
  }
}

// Loads come in batches, ahead of their first use, so that their latencies overlap.
// total(held, pack) is what to add to the residual.
template <class Total>
HPS_FN void norm_row(const NormRows<Element>& rows, i64 number, Total total) {
  Pack loaded[kHeld];
  Sum added[kHeld];
  float squares = 0;
  const Norm& norm = rows.norm;
  for_held([&](int held, int pack) { loaded[held] = rows.row(norm.residual, number).load(pack); });
  for_held([&](int held, int pack) {
    added[held] = total(held, pack);
    added[held].add(Sum::of(loaded[held]));
    squares += rows.squares(added[held]);
  });
  for_held([&](int held, int pack) { loaded[held] = rows.row(norm.weight, 0).load(pack); });
  for_held([&](int held, int pack) { rows.write_residual(number, pack, added[held]); });
  const float scale = rows.scale(row_sum(squares));
  for_held([&](int held, int pack) {
    rows.write_out(number, pack, added[held], loaded[held], scale);
  });
}

HPS_KERNEL_FITTING(kAllreduceBlocksFitting) all_reduce_norm(const __grid_constant__ AllreduceNormOp op) {
  ThreadBlock block = {op.sum};
  const auto finish = [&](i64 first, int count, auto total) {
    for (int r = threadIdx.x / kRowThreads; r < count; r += kRowsAtOnce) {
      norm_row({op.norm, HPS_DIM}, first + r, [&](int, int pack) { return total(r, pack); });
    }
  };
  all_reduce_norm_span<Element>(op, HPS_RANKS, HPS_DIM, block, finish);
  block.leave();
}

HPS_KERNEL_FITTING(kAllreduceBlocksFitting) add_norm(const __grid_constant__ AddNormOp op) {
  const NormRows<Element> rows = {op.norm, HPS_DIM};
  for (i64 r = grid_thread() / kRowThreads; r < op.rows; r += grid_threads() / kRowThreads) {
    if (op.wide) {
      norm_row(rows, r, [&](int, int pack) { return rows.wide_values(op.x, r, pack); });
    } else {
      Pack loaded[kHeld];
      for_held([&](int held, int pack) { loaded[held] = rows.row(op.x, r).load(pack); });
      norm_row(rows, r, [&](int held, int) { return Sum::of(loaded[held]); });
    }
  }
}
