// Enough of CUDA to run csrc/cuda on a CPU. A block's threads are fibers that take turns at
// barriers and warp operations; blocks run one after another, in a scrambled order.
#pragma once

// Only C's headers: those of C++ would take longer to compile than most kernels do.
#include <math.h>
#include <sched.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

template <class T> static T max(T a, T b) { return a < b ? b : a; }

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr int kThreads = 256;

struct Fiber {
  jmp_buf place;
  bool done, at_barrier;
  unsigned waiting_for;  // The mask of a warp operation.
  unsigned long long offered, received[32];
};

static Fiber fibers[kThreads];
static jmp_buf scheduler;
static void (*body)();

// swapcontext would make a system call each time, so it only starts the fibers.
static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void yield() { jump(fibers[threadIdx.x].place, scheduler); }

static void start_fiber(int thread) {
  alignas(16) static char stacks[kThreads][1 << 17];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, [] { for (;; fibers[threadIdx.x].done = true) yield(), body(); }, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Waits for the lanes of `mask`, and returns what each of them offered.
template <class T>
static const unsigned long long* exchange(unsigned mask, T value) {
  Fiber &me = fibers[threadIdx.x], *warp = &fibers[threadIdx.x / 32 * 32];
  me.offered = 0;
  memcpy(&me.offered, &value, sizeof value);
  me.waiting_for = mask;
  for (int lane = 0; lane < 32; ++lane) {
    if (mask >> lane & 1 && warp[lane].waiting_for != mask) return yield(), me.received;
  }
  for (int lane = 0; lane < 32; ++lane) me.received[lane] = warp[lane].offered;
  for (int lane = 0; lane < 32; ++lane) {
    if (!(mask >> lane & 1)) continue;
    memmove(warp[lane].received, me.received, sizeof me.received);
    warp[lane].waiting_for = 0;
  }
  return me.received;
}

template <class T>
static T from_lane(unsigned mask, T value, int lane) {
  memcpy(&value, exchange(mask, value) + lane, sizeof value);
  return value;
}

static void scramble(int* order, int count) {
  static unsigned seed;
  for (int at = 0; at < count; ++at) {
    const int other = rand_r(&seed) % (at + 1);
    order[at] = order[other], order[other] = at;
  }
}

// False if the block's threads wait for one another for ever.
static bool run_block() {
  int order[kThreads];
  scramble(order, kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    Fiber& fiber = fibers[thread];
    if (!fiber.done) start_fiber(thread);  // At first, and after a deadlock.
    fiber.done = fiber.at_barrier = fiber.waiting_for = 0;
  }
  while (true) {
    int ran = 0, live = 0, held = 0;
    for (int thread : order) {
      Fiber& fiber = fibers[threadIdx.x = thread];
      if (!fiber.done && !fiber.at_barrier && !fiber.waiting_for) {
        ++ran;
        jump(scheduler, fiber.place);
      }
      live += !fiber.done;
      held += fiber.at_barrier;
    }
    if (!live) return true;
    if (held == live) for (Fiber& fiber : fibers) fiber.at_barrier = false;
    else if (!ran) return false;
  }
}

template <class T>
static T take(const char*& words) {
  alignas(T) char copy[sizeof(T)];
  memcpy(copy, words, sizeof copy), words += sizeof copy;
  return *reinterpret_cast<T*>(copy);
}

// Returns 1 if the words do not match the kernel's parameters, and 2 for a deadlock.
template <class... Parameters>
static int launch(void (*kernel)(Parameters...), int blocks, const char* words, size_t bytes) {
  if (bytes != (sizeof(Parameters) + ...)) return 1;
  static decltype(kernel) launched;
  static const char* arguments;
  struct Call {  // Braces evaluate their arguments in order, and a call need not.
    Call(Parameters... each) { launched(each...); }
  };
  launched = kernel, arguments = words, gridDim.x = blocks;
  body = [] {
    const char* at = arguments;
    Call{take<Parameters>(at)...};
  };
  int *order = new int[blocks], ended = 0;
  scramble(order, blocks);
  while (ended < blocks && (blockIdx.x = order[ended], run_block())) ++ended;
  delete[] order;
  return ended < blocks ? 2 : 0;
}

}  // namespace emulator

static void __syncthreads() { emulator::fibers[threadIdx.x].at_barrier = true; emulator::yield(); }
static bool __syncthreads_or(bool vote) {
  static bool any;
  __syncthreads(), any = false, __syncthreads(), any |= vote, __syncthreads();
  return any;
}
static void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }
static void __threadfence() {}
static void fence() {}
static void __trap() { __builtin_trap(); }

template <class T> static T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return emulator::from_lane(mask, value, threadIdx.x % 32 / width * width + lane % width);
}
template <class T> static T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return emulator::from_lane(mask, value, lane < distance ? lane : lane - distance);
}
template <class T> static T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return emulator::from_lane(mask, value, threadIdx.x % 32 ^ bits);
}
static unsigned lanes_offering(unsigned mask, unsigned own, unsigned wanted) {
  const unsigned long long* all = emulator::exchange(mask, own);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane] == wanted) << lane;
  return lanes & mask;
}
static unsigned __ballot_sync(unsigned mask, bool vote) { return lanes_offering(mask, vote, 1); }
static unsigned __match_any_sync(unsigned mask, unsigned x) { return lanes_offering(mask, x, x); }
static bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }
static bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

template <class T> static T swap_in(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> static T atomicAdd(T* at, T amount) { return swap_in<T>(at, *at + amount); }
template <class T> static T atomicMax(T* at, T value) { return swap_in(at, max(*at, value)); }
template <class T> static T atomicMin(T* at, T x) { return swap_in(at, x < *at ? x : *at); }
template <class T> static T atomicOr(T* at, T bits) { return swap_in(at, *at | bits); }
template <class T> static T atomicAnd(T* at, T bits) { return swap_in(at, *at & bits); }
template <class T> static T atomicExch(T* at, T value) { return swap_in(at, value); }
template <class T> static T atomicInc(T* at, T last) {
  return swap_in<T>(at, *at >= last ? 0 : *at + 1);
}
static unsigned increment_acquiring(unsigned* at, unsigned last) { return atomicInc(at, last); }
template <class T> static T atomicCAS(T* at, T old, T value) {
  return swap_in(at, *at == old ? value : *at);
}
template <class T> static T __ldg(const T* at) { return *at; }
template <class T> static T __ldca(const T* at) { return *at; }
template <class T> static T __ldcg(const T* at) { return *at; }
template <class T> static T __ldcs(const T* at) { return *at; }
template <class T> static void __stcg(T* at, T value) { *at = value; }
template <class T> static void __stcs(T* at, T value) { *at = value; }

static long long now() {
  timespec time;
  return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}
template <class T> static void store_release(T* at, T x) { __atomic_store_n(at, x, __ATOMIC_RELEASE); }
template <class T> static T load_acquire(T* at) {
  return sched_yield(), __atomic_load_n(at, __ATOMIC_ACQUIRE);  // The peer may need this core.
}

static unsigned two_halves(float low, float high) {
  const _Float16 halves[2] = {(_Float16)low, (_Float16)high};
  unsigned both;
  return memcpy(&both, halves, 4), both;
}
// mma.m16n8k16, given the lane's parts of its quad's two rows and of its quad's column.
static void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 column) {
  _Float16 rows[2][16], columns[2][16];
  const int lane = threadIdx.x % 32;
  memcpy(rows[0], emulator::exchange(~0u, upper) + lane / 4 * 4, sizeof rows[0]);
  memcpy(rows[1], emulator::exchange(~0u, lower) + lane / 4 * 4, sizeof rows[1]);
  memcpy(columns, emulator::exchange(~0u, column) + lane % 4 * 8, sizeof columns);
  for (int at = 0; at < 4; ++at) {
    for (int k = 0; k < 16; ++k) sums[at] += (float)rows[at / 2][k] * (float)columns[at % 2][k];
  }
}

static int __popc(unsigned x) { return __builtin_popcount(x); }
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
static int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
static unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (; a; a >>= 8, b >>= 8) sum += (a & 0xFF) * (b & 0xFF);
  return sum;
}
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
