// 64-bit FNV-1a, which gives a text its key. Trained models depend on it, so it never changes.
#pragma once

#include "base.h"

namespace heterps {

constexpr u64 kFnvOffsetBasis = 0xcbf29ce484222325ull;

HPS_FN u64 fnv1a(u64 hash, u8 byte) { return (hash ^ byte) * 0x100000001b3ull; }

}  // namespace heterps
