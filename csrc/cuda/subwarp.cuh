// A subwarp is the lanes of a warp that hold one vector of HPS_DIM floats between them.
#pragma once

#include "../common/quantized.h"
#include "../common/row.h"
#include "block.cuh"

namespace heterps {

using Element = HPS_ELEMENT;
using Stored = Element::Stored;

constexpr int kDim = HPS_DIM;
constexpr int kWidth = kDim % 4 ? 1 : 4;  // Elements in a chunk, which one access moves.
constexpr int kChunks = kDim / kWidth;

// A warp's subwarps share each instruction, so a lane takes several chunks once its subwarp covers
// a line of the cache. Chunks of one element make short accesses, so there a lane takes as many as
// there are lanes, within twice that limit. heterps/backend repeats this to size its grids.
constexpr int kUsualChunks = 4;
#ifndef HPS_LANE_CHUNKS
#define HPS_LANE_CHUNKS kUsualChunks
#endif
constexpr int lanes_from(int lanes) {
  const int single = lanes < 2 * HPS_LANE_CHUNKS ? lanes : 2 * HPS_LANE_CHUNKS;
  const int chunks = kWidth == 1 ? single : lanes < 8 ? 1 : HPS_LANE_CHUNKS;
  return lanes == 32 || lanes * chunks >= kChunks ? lanes : lanes_from(2 * lanes);
}
constexpr int kLanes = lanes_from(1);
constexpr int kSubwarps = 32 / kLanes;  // In a warp.
constexpr int kLaneChunks = (kChunks + kLanes - 1) / kLanes;
constexpr int kLaneFloats = kLaneChunks * kWidth;

// Longer shares stay in local memory: unrolled, they would spill anyway, and compile slowly.
constexpr int kUnroll = kLaneFloats <= 16 ? kLaneChunks : 1;

HPS_FN int subwarp_lane() { return threadIdx.x % kLanes; }
HPS_FN u32 subwarp_mask() {
  return (kWholeWarp >> (32 - kLanes)) << (warp_lane() - subwarp_lane());
}

template <class Body>
HPS_FN void for_items_by_subwarp(i64 count, Body body) {
  for (i64 i = grid_thread() / kLanes; i < count; i += grid_threads() / kLanes) body(i);
}

// The warp's lanes that have this place in their subwarp.
HPS_FN u32 in_each_subwarp(int lane) { return kWholeWarp / (kWholeWarp >> (32 - kLanes)) << lane; }

// And those that have this place or a later one.
HPS_FN u32 from_each_subwarp(int lane) { return ~(in_each_subwarp(lane) - in_each_subwarp(0)); }

// The whole warp calls it.
template <class T>
HPS_FN T from_subwarp_lane(T value, int lane) {
  return kLanes == 1 ? value : __shfl_sync(kWholeWarp, value, lane, kLanes);
}

template <class T>
HPS_FN T* from_subwarp_lane(T* pointer, int lane) {
  return (T*)from_subwarp_lane((u64)pointer, lane);
}

// `lanes` call it. A mask that differs between the subwarps is slower.
template <class T>
HPS_FN T subwarp_sum(T value, u32 lanes = subwarp_mask()) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(lanes, value, distance);
  }
  return value;
}

// Calls body(index in the lane's share, column) at the start of each of this lane's chunks.
template <class Body>
HPS_FN void for_chunks(Body body) {
#pragma unroll kUnroll
  for (int k = 0; k < kLaneChunks; ++k) {
    const int chunk = k * kLanes + subwarp_lane();
    if (kChunks % kLanes == 0 || chunk < kChunks) body(k * kWidth, chunk * kWidth);
  }
}

template <class Body>
HPS_FN void for_elements(Body body) {
  for_chunks([&](int i, int column) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) body(i + e, column + e);
  });
}

template <class T>
struct alignas(sizeof(T) * kWidth) Chunk {
  T items[kWidth];
};

// One lane's share of a vector.
template <class T>
struct Share {
  T items[kLaneFloats];

  HPS_FN T& operator[](int i) { return items[i]; }
  HPS_FN T operator[](int i) const { return items[i]; }

  HPS_FN void clear() {
    for_elements([&](int i, int) { items[i] = 0; });
  }
  HPS_FN void load(const T* from, bool aligned = true) {
    if (!aligned) return for_elements([&](int i, int column) { items[i] = from[column]; });
    for_chunks([&](int i, int column) {
      const Chunk<T> chunk = *(const Chunk<T>*)(from + column);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) items[i + e] = chunk.items[e];
    });
  }
  HPS_FN void load_from_l2(const float* from) {
    if constexpr (kWidth == 4) {
      for_chunks([&](int i, int column) {
        const float4 chunk = __ldcg((const float4*)(from + column));
        items[i] = chunk.x, items[i + 1] = chunk.y, items[i + 2] = chunk.z, items[i + 3] = chunk.w;
      });
    } else {
      for_elements([&](int i, int column) { items[i] = __ldcg(from + column); });
    }
  }
  // For what is not read again soon, and so should push nothing else out of the cache.
  HPS_FN void store_streaming(T* to) const {
    if constexpr (sizeof(Chunk<T>) == sizeof(float4)) {
      for_chunks([&](int i, int column) {
        __stcs((float4*)(to + column), float4{items[i], items[i + 1], items[i + 2], items[i + 3]});
      });
    } else {
      store(to);
    }
  }
  HPS_FN void store(T* to) const {
    for_chunks([&](int i, int column) {
      Chunk<T> chunk;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) chunk.items[e] = items[i + e];
      *(Chunk<T>*)(to + column) = chunk;
    });
  }
};

using Vector = Share<float>;

// One lane's share of a row that is being read. It stays as it was stored until it is used.
template <class Format>
struct StoredShare {
  Share<Stored> stored;

  HPS_FN float operator[](int i) const { return Format::load(stored[i]); }
  HPS_FN void clear() { stored.clear(); }
  HPS_FN void load(const Stored* vectors, i32 row) { stored.load(vectors + (i64)row * kDim); }

  // What a key with no row would read if it were given one.
  HPS_FN void draw(const Table& table, i64 key) {
    const u64 stream = key_stream(table.seed, key);
    for_elements([&](int i, int column) {
      stored[i] = Format::nearest(initial_value(table, stream, column));
    });
  }
};

template <int kBits>
struct StoredShare<Quantized<kBits>> {
  using Format = Quantized<kBits>;
  u32 codes[kLaneChunks];  // A chunk's, from the lowest bits on.
  Scaling scaling;

  HPS_FN float operator[](int i) const {
    return scaling.value((float)(codes[i / kWidth] >> i % kWidth * kBits & Format::kTopCode));
  }
  HPS_FN void clear() { *this = {}; }
  HPS_FN void load(const Stored* vectors, i32 row) {
    const u8* from = (const u8*)vectors + row * stored_width<Format>(kDim);
    for_chunks([&](int i, int column) {
      if (kWidth == 1) codes[i] = Format::code(from, column);
      else if (kBits == 8) codes[i / kWidth] = ((const u32*)from)[column / kWidth];
      else codes[i / kWidth] = ((const u16*)from)[column / kWidth];
    });
    scaling = Scaling::of<Format>(from, kDim);
  }
  HPS_FN void draw(const Table&, i64) {}  // No key is given such a row.
};

using RowShare = StoredShare<Element>;

}  // namespace heterps
