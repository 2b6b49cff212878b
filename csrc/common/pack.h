// Dense tensors, 16 bytes at a time. Unlike a row's values, theirs may be infinite or NaN.
#pragma once

#include "element.h"

namespace heterps {

HPS_FN float widened(Float32, u32 bits) { return float_of(bits); }
HPS_FN float widened(BFloat16, u32 bits) { return BFloat16::load(bits); }
HPS_FN u32 narrowed(Float32, float x) { return bits_of(x); }
HPS_FN u32 narrowed(BFloat16, float x) { return x == x ? BFloat16::nearest(x) : 0x7FFF; }

#ifdef __CUDA_ARCH__
HPS_FN float widened(Float16, u32 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
  return x;
}
HPS_FN u32 narrowed(Float16, float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#else
// Without branches, so that a pack's elements are converted together.
HPS_FN u32 chosen(bool first, u32 a, u32 b) { return b ^ ((a ^ b) & -(u32)first); }

HPS_FN float widened(Float16, u32 bits) {
  const i32 rest = bits & 0x7FFF;
  const u32 normal = ((rest << 13) + Float16::kRebias) | chosen(rest >= 0x7C00, 0x7F800000, 0);
  return float_of(chosen(rest < 0x400, bits_of(rest * 0x1p-24f), normal) | (bits & 0x8000) << 16);
}
HPS_FN u32 narrowed(Float16, float x) {
  const i32 rest = bits_of(x) & 0x7FFFFFFF;
  const i32 normal = (rest - Float16::kRebias + 0xFFF + (rest >> 13 & 1)) >> 13;
  // A float's last bit at 0.5 is worth the least float16, so the addition does the rounding.
  const u32 subnormal = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
  const u32 finite = chosen(rest < (i32)bits_of(0x1p-14f), subnormal, least(normal, 0x7C00));
  return chosen(rest > 0x7F800000, 0x7FFF, finite | (bits_of(x) >> 16 & 0x8000));
}
#endif

HPS_FN u32 stored_bits(float x) { return bits_of(x); }
HPS_FN u16 stored_bits(u16 x) { return x; }

// As torch casts to and from float32.
template <class Element>
HPS_FN float cast_from(typename Element::Stored x) {
  return widened(Element(), stored_bits(x));
}
template <class Element>
HPS_FN typename Element::Stored cast_to(float x) {
  if constexpr (sizeof(typename Element::Stored) == sizeof x) return x;
  else return narrowed(Element(), x);
}

struct alignas(16) Pack {
  u32 words[4];
};

// A GPU's registers are words, so it shifts. A CPU's compiler vectorizes an array of the elements.
template <class Bits>
struct Fields {
  static constexpr int kBits = 8 * sizeof(Bits), kInWord = 32 / kBits;
#ifdef __CUDACC__
  Pack pack;

  HPS_FN u32 get(int k) const { return pack.words[k / kInWord] >> k % kInWord * kBits; }
  HPS_FN void put(int k, u32 bits) { pack.words[k / kInWord] |= bits << k % kInWord * kBits; }
  template <class Body>
  static HPS_FN void each(Body body) {
    for (int k = 0; k < 4 * kInWord; ++k) body(k);
  }
#else
  union {
    Pack pack;
    Bits fields[4 * kInWord];
  };

  HPS_FN u32 get(int k) const { return fields[k]; }
  HPS_FN void put(int k, u32 bits) { fields[k] = bits; }
  template <class Body>
  static HPS_FN void each(Body body) {
#pragma GCC unroll 1  // GCC turns branches into selects only in a loop.
    for (int k = 0; k < 4 * kInWord; ++k) body(k);
  }
#endif
};

// A pack's elements, in float32.
template <class Element>
struct Values {
  using Packed = Fields<decltype(stored_bits(typename Element::Stored()))>;
  static constexpr int kInWord = Packed::kInWord, kCount = 4 * kInWord;

  float at[kCount];

  static HPS_FN Values of(const Pack& pack) {
    const Packed packed = {pack};
    Values values;
    Packed::each([&](int k) { values.at[k] = widened(Element(), packed.get(k)); });
    return values;
  }
  HPS_FN Pack rounded() const {
    Packed packed = {};
    Packed::each([&](int k) { packed.put(k, narrowed(Element(), at[k])); });
    return packed.pack;
  }
  HPS_FN void add(const Values& more) {
    for (int k = 0; k < kCount; ++k) at[k] += more.at[k];
  }

  // Unrounded, they fill kInWord packs, which lie `stride` apart so that a warp's are contiguous.
  static HPS_FN Values load_wide(const Pack* from, i64 stride) {
    Values values;
    for (int part = 0; part < kInWord; ++part) {
      const Pack pack = from[part * stride];
      for (int k = 0; k < 4; ++k) values.at[4 * part + k] = float_of(pack.words[k]);
    }
    return values;
  }
  HPS_FN void store_wide(Pack* to, i64 stride) const {
    for (int part = 0; part < kInWord; ++part) {
      Pack pack;
      for (int k = 0; k < 4; ++k) pack.words[k] = bits_of(at[4 * part + k]);
      to[part * stride] = pack;
    }
  }
};

// A caller's elements, which may start anywhere and end within a pack. The rest of that reads as 0.
template <class Element>
struct Elements {
  using Stored = typename Element::Stored;
  using Packed = typename Values<Element>::Packed;
  static constexpr int kCount = Values<Element>::kCount;

  Stored* data;
  i64 count;

  HPS_FN bool is_whole(i64 pack) const { return (u64)data % 16 == 0 && pack < count / kCount; }

  HPS_FN Pack load(i64 pack) const {
    if (is_whole(pack)) return ((const Pack*)data)[pack];
    Packed found = {};
    for (int k = 0; k < kCount; ++k) {
      if (pack * kCount + k < count) found.put(k, stored_bits(data[pack * kCount + k]));
    }
    return found.pack;
  }
  HPS_FN void store(i64 pack, const Pack& given) const {
    if (is_whole(pack)) return (void)(((Pack*)data)[pack] = given);
    const Packed fields = {given};
    for (int k = 0; k < kCount; ++k) {
      if (pack * kCount + k < count) set(data[pack * kCount + k], fields.get(k));
    }
  }

 private:
  static HPS_FN void set(float& x, u32 to) { x = float_of(to); }
  static HPS_FN void set(u16& x, u32 to) { x = to; }
};

}  // namespace heterps
