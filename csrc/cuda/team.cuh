// A team is the lanes of a warp that hold one vector of HPS_DIM floats between them.
#pragma once

#include "../common/row.h"
#include "../common/store_ops.h"
#include "block.cuh"

namespace heterps {

using Element = HPS_ELEMENT;
using Stored = Element::Stored;

constexpr int kDim = HPS_DIM;
constexpr int kWidth = kDim % 4 ? 1 : 4;  // Elements in a chunk, which one access moves.
constexpr int kChunks = kDim / kWidth;
constexpr int kLanes =
    kChunks > 16 ? 32 : kChunks > 8 ? 16 : kChunks > 4 ? 8 : kChunks > 2 ? 4 : kChunks;
constexpr int kLaneChunks = (kChunks + kLanes - 1) / kLanes;
constexpr int kLaneFloats = kLaneChunks * kWidth;

// Longer shares stay in local memory: unrolled, they would spill anyway, and compile slowly.
constexpr int kUnroll = kLaneFloats <= 16 ? kLaneChunks : 1;

// With a warp to a row of one chunk a lane, more resident warps hide latency better than deeper
// loads do: on an H200 at dim 128, trading depth for them took 7% off a step with long bags.
constexpr bool kLean = kLanes == 32 && kLaneFloats <= 4;

// Vectors loaded before the first is used.
constexpr int kDepth = kLean ? 2 : kLaneFloats <= 4 ? 4 : kLaneFloats <= 8 ? 2 : 1;

HPS_FN int team_lane() { return threadIdx.x % kLanes; }
HPS_FN u32 team_mask() { return (kWholeWarp >> (32 - kLanes)) << (warp_lane() - team_lane()); }

template <class Body>
HPS_FN void for_items_by_team(i64 count, Body body) {
  for (i64 i = grid_thread() / kLanes; i < count; i += grid_threads() / kLanes) body(i);
}

template <class T>
HPS_FN T from_team_lane(T value, int lane) {
  return kLanes == 1 ? value : __shfl_sync(team_mask(), value, lane, kLanes);
}

template <class T>
HPS_FN T team_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(team_mask(), value, distance);
  }
  return value;
}

// Calls body(index in the lane's share, column) at the start of each of this lane's chunks.
template <class Body>
HPS_FN void for_chunks(Body body) {
#pragma unroll kUnroll
  for (int k = 0; k < kLaneChunks; ++k) {
    const int chunk = k * kLanes + team_lane();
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
  HPS_FN void store(T* to, bool aligned = true) const {
    if (!aligned) return for_elements([&](int i, int column) { to[column] = items[i]; });
    for_chunks([&](int i, int column) {
      Chunk<T> chunk;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) chunk.items[e] = items[i + e];
      *(Chunk<T>*)(to + column) = chunk;
    });
  }
};

using Vector = Share<float>;

// A key with no row reads zeros, or its initial value if `unborn`.
HPS_FN void load_row(const Source& from, const Stored* vectors, i32 entry, i32 row, bool unborn,
                     Share<Stored>& values) {
  values.clear();
  if (row >= 0) values.load(vectors + (i64)row * kDim);
  if (!unborn || row != kMissing) return;
  const Table& table = from.source.store->tables[from.source.list.tables[entry]];
  if (!table.creates_on_pull()) return;
  const u64 stream = key_stream(table.seed, from.source.list.keys[entry]);
  for_elements([&](int i, int column) {
    values[i] = Element::nearest(initial_value(table, stream, column));
  });
}

}  // namespace heterps
