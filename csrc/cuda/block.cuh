// Loops over a grid, and scans over a warp or a block.
#pragma once

#include "../common/base.h"

// Every kernel is launched with kBlock threads a block.
#define HPS_KERNEL extern "C" __global__ void __launch_bounds__(heterps::kBlock)

// A kernel whose registers are limited, so that this many blocks fit on a multiprocessor.
#define HPS_KERNEL_FITTING(blocks) \
  extern "C" __global__ void __launch_bounds__(heterps::kBlock, blocks)

namespace heterps {

constexpr int kBlock = 256;
constexpr int kWarps = kBlock / 32;
constexpr u32 kWholeWarp = 0xFFFFFFFFu;

HPS_FN int warp_lane() { return threadIdx.x % 32; }
HPS_FN int block_warp() { return threadIdx.x / 32; }
HPS_FN u32 lanes_below(int lane) { return (1u << lane) - 1; }
HPS_FN i64 grid_thread() { return (i64)blockIdx.x * kBlock + threadIdx.x; }
HPS_FN i64 grid_threads() { return (i64)gridDim.x * kBlock; }

// A kernel that starts with this is launched while the one before it still runs, where the GPU can
// do that. Here it waits for all that came before, and then lets the next one be launched.
HPS_FN void follow() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An unrolled loop, so that arrays that it indexes stay in registers. If the body sets only some
// items, give the array an initializer: the compiler keeps the others alive around every enclosing
// loop, and spills for them.
template <int kCount, class Body>
HPS_FN void for_each(Body body) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) body(k);
}

template <class Body>
HPS_FN void for_items(i64 count, Body body) {
  for (i64 i = grid_thread(); i < count; i += grid_threads()) body(i);
}

// As for_items, but whole warps go round together, so the body also sees i >= count.
template <class Body>
HPS_FN void for_items_by_warp(i64 count, Body body) {
  for (i64 i = grid_thread(); i - warp_lane() < count; i += grid_threads()) body(i);
}

// Likewise for whole blocks.
template <class Body>
HPS_FN void for_items_by_block(i64 count, Body body) {
  for (i64 i = grid_thread(); i - threadIdx.x < count; i += grid_threads()) body(i);
}

// Calls body(lane) on the whole warp, for each lane on which `chosen` is true.
template <class Body>
HPS_FN void for_chosen_lanes(bool chosen, Body body) {
  for (u32 rest = __ballot_sync(kWholeWarp, chosen); rest; rest &= rest - 1) body(__ffs(rest) - 1);
}

// A structure of 16 bytes as one access moves it. The compiler would split it by its fields.
template <class To, class From>
HPS_FN To recast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Scan {
  T before;  // The sum over lower threads.
  T total;
};

template <class T>
HPS_FN Scan<T> warp_scan(T value) {
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, sum, distance);
    if (warp_lane() >= distance) sum += lower;
  }
  return {sum - value, __shfl_sync(kWholeWarp, sum, 31)};
}

template <class T>
HPS_FN Scan<T> block_scan(T value) {
  __shared__ T warp_totals[kWarps];
  const Scan<T> in_warp = warp_scan(value);
  __syncthreads();  // An earlier call may still be reading warp_totals.
  if (warp_lane() == 0) warp_totals[block_warp()] = in_warp.total;
  __syncthreads();
  Scan<T> scan = {in_warp.before, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < block_warp()) scan.before += warp_totals[warp];
    scan.total += warp_totals[warp];
  }
  return scan;
}

}  // namespace heterps
