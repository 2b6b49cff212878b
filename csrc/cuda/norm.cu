// Adding to a residual and taking its RMS norm: after an allreduce in the same kernel, or alone.
#include "../common/norm.h"
#include "crew.cuh"

using namespace heterps;

using Element = HPS_ELEMENT;
using Sum = Values<Element>;

// A row stays in the registers of a team: a warp, or the block if it is too long for that.
constexpr int kRowPacks = (HPS_DIM + Sum::kCount - 1) / Sum::kCount;
constexpr int kTeam = kRowPacks <= 128 ? 32 : kBlock, kTeams = kBlock / kTeam;
constexpr int kHeld = (kRowPacks + kTeam - 1) / kTeam;

// Every thread gets the same bits.
HPS_FN float team_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kWholeWarp, x, distance);
  if (kTeam == 32) return x;
  __shared__ float warp_sums[kWarps];
  __syncthreads();  // An earlier call may still be reading warp_sums.
  if (warp_lane() == 0) warp_sums[block_warp()] = x;
  __syncthreads();
  x = 0;
  for (const float its : warp_sums) x += its;
  return x;
}

template <class Body>
HPS_FN void for_held(Body body) {
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const int pack = held * kTeam + threadIdx.x % kTeam;
    if ((held + 1) * kTeam <= kRowPacks || pack < kRowPacks) body(held, pack);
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
  const float scale = rows.scale(team_sum(squares));
  for_held([&](int held, int pack) {
    rows.write_out(number, pack, added[held], loaded[held], scale);
  });
}

HPS_KERNEL_FITTING(kCrewsFitting) all_reduce_norm(const __grid_constant__ AllreduceNormOp op) {
  Crew crew = {op.sum};
  const auto finish = [&](i64 first, int count, auto total) {
    for (int r = threadIdx.x / kTeam; r < count; r += kTeams) {
      norm_row({op.norm, HPS_DIM}, first + r, [&](int, int pack) { return total(r, pack); });
    }
  };
  all_reduce_norm_span<Element>(op, HPS_RANKS, HPS_DIM, crew, finish);
  crew.leave();
}

HPS_KERNEL_FITTING(kCrewsFitting) add_norm(const __grid_constant__ AddNormOp op) {
  const NormRows<Element> rows = {op.norm, HPS_DIM};
  for (i64 r = grid_thread() / kTeam; r < op.rows; r += grid_threads() / kTeam) {
    if (op.wide) {
      norm_row(rows, r, [&](int, int pack) { return rows.wide_values(op.x, r, pack); });
    } else {
      Pack loaded[kHeld];
      for_held([&](int held, int pack) { loaded[held] = rows.row(op.x, r).load(pack); });
      norm_row(rows, r, [&](int held, int) { return Sum::of(loaded[held]); });
    }
  }
}
