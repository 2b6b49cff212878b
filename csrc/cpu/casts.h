// Casting a row of an output to 16 bits, and a row of its gradient back to float32.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../common/pack.h"
#include "columns.h"

namespace heterps::cpu {

#ifdef __x86_64__
// Every CPU with AVX2 converts float16 in one instruction, which GCC does not use in a plain loop.
__attribute__((target("avx2,f16c"))) inline void narrow_lanes(const float* from, u16* to) {
  const __m256 x = _mm256_loadu_ps(from), nan = _mm256_set1_ps(float_of(0x7FFFFFFF));
  const __m256 one_nan = _mm256_blendv_ps(x, nan, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
}

__attribute__((target("avx2,f16c"))) inline void widen_lanes(const u16* from, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)));
}
#endif

template <class Output, class Dim>
HPS_FN void round_row(const float* row, Dim dim, u16* to) {
#ifdef __x86_64__
  if (std::is_same_v<Output, Float16> && uses_avx2()) {
    const i64 whole = dim & -kLanes;
    for (i64 c = 0; c < whole; c += kLanes) narrow_lanes(row + c, to + c);
    for (i64 c = whole; c < dim; ++c) to[c] = cast_to<Output>(row[c]);
    return;
  }
#endif
  for_columns(dim, [&](i64 c) { to[c] = cast_to<Output>(row[c]); });
}

// Calls body(column, value) on each column. The calls must not depend on one another.
template <class Grad, class Dim, class Body>
HPS_FN void for_widened(const typename Grad::Stored* row, Dim dim, Body body) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<Grad, Float16>) {
    if (uses_avx2()) {
      const i64 whole = dim & -kLanes;
      for (i64 c = 0; c < whole; c += kLanes) {
        float wide[kLanes];
        widen_lanes(row + c, wide);
        for_lanes<kLanes>(0, [&](i64 lane) { body(c + lane, wide[lane]); });
      }
      for (i64 c = whole; c < dim; ++c) body(c, cast_from<Grad>(row[c]));
      return;
    }
  }
#endif
  for_columns(dim, [&](i64 c) { body(c, cast_from<Grad>(row[c])); });
}

}  // namespace heterps::cpu
