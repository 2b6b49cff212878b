// Packing the few items that a block has work for.
#pragma once

#include "block.cuh"

namespace heterps {

// The set bits of one mask from each thread, as a list that the block can share out evenly. Bit b
// of a mask stands for the number `base + b * step`. It lives in shared memory.
struct BitList {
  u32 masks[kBlock], bases[kBlock];
  i32 starts[kBlock];

  // The whole block calls it. Returns the length of the list.
  HPS_FN i32 fill(u32 mask, u32 base) {
    const Scan<i32> scan = block_scan<i32>(__popc(mask));
    masks[threadIdx.x] = mask, bases[threadIdx.x] = base, starts[threadIdx.x] = scan.before;
    __syncthreads();
    return scan.total;
  }
  HPS_FN u32 item(i32 at, u32 step) const {
    int thread = 0, bit = 0;
#pragma unroll
    for (int half = kBlock / 2; half; half /= 2) thread += starts[thread + half] <= at ? half : 0;
    const u32 mask = masks[thread];
    const i32 rank = at - starts[thread];
#pragma unroll
    for (int half = 16; half; half /= 2) {
      bit += __popc(mask & lanes_below(bit + half)) <= rank ? half : 0;
    }
    return bases[thread] + bit * step;
  }
};

}  // namespace heterps
