// The barrier among GPUs that share memory, the clock, and the seals. Each is one block.
#include "../common/barrier.h"
#include "block.cuh"

using namespace heterps;

#ifdef __CUDA_ARCH__
HPS_FN i64 now() {
  i64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// At the scope of the system, these put all that this GPU's earlier kernels wrote, in any GPU's
// memory, before all that the peer's later kernels read.
HPS_FN void store_release(u64* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
HPS_FN u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
#endif

// The word that says to give up is in host memory, so a wait this short does not read it.
constexpr i64 kUsualWait = 100'000;

HPS_KERNEL tick(TickOp op) {
  if (threadIdx.x == 0) op(now());
}

HPS_KERNEL seal(SealOp op) {
  if (threadIdx.x == 0) op();
}

// A thread for each peer.
HPS_KERNEL barrier(BarrierOp op) {
  __shared__ i64 verdicts[kBlock];
  const i64 peer = threadIdx.x, start = now();
  const Signal mine = op.next_signal();
  if (op.linked(peer)) store_release(op.word(peer, op.own, mine), mine.bits);
  __syncthreads();  // Every signal leaves before any thread starts to spin.
  verdicts[peer] = 0;
  if (op.linked(peer)) {
    Signal theirs;
    for (bool over = false; !over;) {
      const i64 waited = now() - start;
      theirs = {load_acquire(op.word(op.own, peer, mine))};
      over = op.ends_wait(mine, theirs) || waited > op.patience ||
             (waited > kUsualWait && *op.aborted);
    }
    verdicts[peer] = op.verdict(peer, mine, theirs);
  }
  __syncthreads();
  if (peer != 0) return;
  for (i64 each = 0; each < op.count; ++each) op.report(verdicts[each]);
  ++*op.round;
  op.clock.end(kInnerExchange, start);
  op.clock.end(kInnerBarrier, now());
}
