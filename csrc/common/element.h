// The formats in which a row's vector is stored. Values are finite and within kMax.
#pragma once

#include "base.h"

namespace heterps {

struct Float32 {
  using Stored = float;
  static constexpr float kMax = kFloatMax;
  static HPS_FN float load(float x) { return x; }
  static HPS_FN float nearest(float x) { return x; }
  static HPS_FN float stochastic(float x, u32) { return x; }
};

// Rounding for a 16-bit format. Format::widen gives a magnitude as the format's own bits followed
// by kExtra bits of fraction, so that a carry out of the fraction rounds away from zero.
template <class Format, int kExtra>
struct Rounded {
  using Stored = u16;
  static constexpr u32 kFraction = (1u << kExtra) - 1;

  static HPS_FN u16 nearest(float x) {
    const u32 wide = Format::widen(fabsf(x));
    return narrow(x, wide + kFraction / 2 + ((wide >> kExtra) & 1));  // Ties go to even.
  }
  static HPS_FN u16 stochastic(float x, u32 noise) {
    return narrow(x, Format::widen(fabsf(x)) + (noise & kFraction));
  }
  static HPS_FN u16 narrow(float x, u32 wide) {
    return (u16)(((bits_of(x) >> 16) & 0x8000u) | (wide >> kExtra));
  }
};

struct BFloat16 : Rounded<BFloat16, 16> {
  static constexpr float kMax = 3.3895313892515355e38f;
  static HPS_FN float load(u16 x) { return float_of((u32)x << 16); }
  static HPS_FN u32 widen(float magnitude) { return bits_of(magnitude); }
};

struct Float16 : Rounded<Float16, 13> {
  static constexpr float kMax = 65504.0f;
  static constexpr u32 kRebias = (127 - 15) << 23;

  static HPS_FN float load(u16 x) {
    const u32 rest = x & 0x7FFFu;
    const u32 magnitude = rest < 0x400u ? bits_of((float)rest * 0x1p-24f) : (rest << 13) + kRebias;
    return float_of(magnitude | ((u32)(x & 0x8000u) << 16));
  }
  static HPS_FN u32 widen(float magnitude) {
    if (magnitude >= 0x1p-14f) return bits_of(magnitude) - kRebias;
    const float subnormal = magnitude * 0x1p37f;
    const u32 whole = (u32)subnormal;
    return whole | ((float)whole != subnormal);  // The last bit keeps a near tie from being one.
  }
};

// Not a vector's format: a Ctr row's show and click, which ranks pull as a row of two.
struct Float64 {
  using Stored = double;
  static HPS_FN float load(double x) { return (float)x; }
  static HPS_FN double nearest(float x) { return x; }
};

#define HPS_FOR_EACH_ELEMENT(X) X(Float32) X(Float16) X(BFloat16)

}  // namespace heterps
