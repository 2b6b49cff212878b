// Hashes of keys, and the counter-based random bits behind initial values and rounding.
#pragma once

#include "base.h"

namespace heterps {

constexpr u64 kGolden = 0x9E3779B97F4A7C15ull;

// The SplitMix64 finalizer (Steele, Lea and Flood, 2014): a bijection with full avalanche.
HPS_FN u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

HPS_FN u64 key_hash(i64 key, i32 table) { return mix((u64)key + kGolden * (u64)(table + 1)); }

// The rank that holds a key's row. Each rank's saved rows depend on it, so it never changes. The
// second round makes it independent of key_hash, so that a shard's keys fill its whole index.
HPS_FN u64 owner_hash(i64 key) { return mix(mix((u64)key)); }
HPS_FN i32 owner_of(i64 key, i64 world) { return (i32)high_product(owner_hash(key), world); }

// A stream of random words that belongs to one key of one table. Trained models depend on these
// two functions, so they never change.
HPS_FN u64 key_stream(u64 seed, i64 key) { return mix(mix((u64)key + seed) ^ seed); }
HPS_FN u64 draw(u64 stream, u64 position) { return mix(stream + kGolden * (position + 1)); }

HPS_FN float unit_interval(u64 bits) { return (float)(u32)(bits & 0xFFFFFFu) * 0x1p-24f; }

}  // namespace heterps
