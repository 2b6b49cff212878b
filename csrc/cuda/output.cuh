// Writing a lane's share of an output, and reading that of its gradient. Either may have 16 bits.
#pragma once

#include "../common/pack.h"
#include "subwarp.cuh"

namespace heterps {

using Output = HPS_OUTPUT;
constexpr bool kIs16Bits = sizeof(Output::Stored) == 2;

template <class Format>
HPS_FN u32 narrowed_pair(Format, float low, float high) {
  return narrowed(Format(), low) | narrowed(Format(), high) << 16;
}

#if __CUDA_ARCH__ >= 800
HPS_FN u32 narrowed_pair(BFloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// Output is written once and not read here, so it should not push hot rows out of the cache.
template <class Format>
HPS_FN void write_output(typename Format::Stored* to, bool aligned, const Vector& values) {
  if constexpr (sizeof *to == sizeof(float)) {
    if (aligned) return values.store_streaming(to);
  } else if constexpr (kWidth == 4) {
    if (aligned) {
      return for_chunks([&](int i, int column) {
        const uint2 chunk = {narrowed_pair(Format(), values[i], values[i + 1]),
                             narrowed_pair(Format(), values[i + 2], values[i + 3])};
        __stcs((uint2*)(to + column), chunk);
      });
    }
  }
  for_elements([&](int i, int column) { to[column] = cast_to<Format>(values[i]); });
}

// It stays as it was stored until it is used, so that one of 16 bits takes half the registers.
template <bool kAligned>
struct GradShare {
  static constexpr bool kChunked = kAligned && kWidth == 4;
  static constexpr int kInWord = kChunked && kIs16Bits ? 2 : 1;
  u32 words[kLaneFloats / kInWord];

  HPS_FN float operator[](int i) const {
    return widened(Output(), words[i / kInWord] >> i % kInWord * 16);
  }
  HPS_FN void load(const Output::Stored* from) {
    if constexpr (!kChunked) {
      for_elements([&](int i, int column) { words[i] = stored_bits(__ldca(from + column)); });
    } else if constexpr (kIs16Bits) {
      for_chunks([&](int i, int column) {
        const uint2 chunk = __ldca((const uint2*)(from + column));
        words[i / 2] = chunk.x, words[i / 2 + 1] = chunk.y;
      });
    } else {
      for_chunks([&](int i, int column) {
        const uint4 chunk = __ldca((const uint4*)(from + column));
        words[i] = chunk.x, words[i + 1] = chunk.y, words[i + 2] = chunk.z, words[i + 3] = chunk.w;
      });
    }
  }
};

}  // namespace heterps
