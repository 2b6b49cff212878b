// Integer types and the few primitives that differ between the host and the device.
// NVRTC has no standard library, so the device side includes nothing.
#pragma once

#ifdef __CUDACC__
#define HPS_FN __device__ __forceinline__
#else
#include <math.h>
#include <string.h>
#define HPS_FN inline __attribute__((always_inline))
#endif

namespace heterps {

using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

template <class T>
HPS_FN T least(T a, T b) { return a < b ? a : b; }

template <class T>
HPS_FN T ceil_div(T a, T b) { return (a + b - 1) / b; }

// The atomics are relaxed and return the old value. They only count and claim: what they guard
// is read by a later operation.
#ifdef __CUDACC__
HPS_FN u32 bits_of(float x) { return __float_as_uint(x); }
HPS_FN float float_of(u32 bits) { return __uint_as_float(bits); }
HPS_FN u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }
HPS_FN i64 atomic_add(i64* at, i64 amount) { return (i64)atomicAdd((u64*)at, (u64)amount); }
HPS_FN i32 atomic_cas(i32* at, i32 expected, i32 value) { return atomicCAS(at, expected, value); }
HPS_FN i32 atomic_peek(const i32* at) { return *at; }  // It may be stale.
HPS_FN void atomic_set_bits(u32* at, u32 bits) { atomicOr(at, bits); }
#else
HPS_FN i32 atomic_peek(const i32* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
HPS_FN u32 bits_of(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
HPS_FN float float_of(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
HPS_FN u64 high_product(u64 a, u64 b) { return (u64)(((unsigned __int128)a * b) >> 64); }
HPS_FN i64 atomic_add(i64* at, i64 amount) {
  return __atomic_fetch_add(at, amount, __ATOMIC_RELAXED);
}
HPS_FN i32 atomic_cas(i32* at, i32 expected, i32 value) {
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
HPS_FN void atomic_set_bits(u32* at, u32 bits) {
  if (bits & ~__atomic_load_n(at, __ATOMIC_RELAXED)) __atomic_fetch_or(at, bits, __ATOMIC_RELAXED);
}
#endif

constexpr float kFloatMax = 3.4028234663852886e38f;

HPS_FN float not_a_number() { return float_of(0x7FC00000u); }

// False for NaN too.
HPS_FN bool within(float x, float limit) { return fabsf(x) <= limit; }

}  // namespace heterps
