// Waiting on the GPU, for another block or for a peer's signal.
#pragma once

#include "../common/barrier.h"
#include "block.cuh"

namespace heterps {

#ifdef __CUDA_ARCH__
HPS_FN i64 now() {
  i64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// At the scope of the system, these put all that this GPU's earlier kernels wrote, in any GPU's
// memory, before all that the peer's later kernels read. With __syncthreads() before the one and
// after the other, that holds for the two blocks' own writes and reads too.
HPS_FN void store_release(u64* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
HPS_FN u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

// Acquires and releases within the GPU. __threadfence() also orders all fences, and takes longer.
HPS_FN void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// atomicInc, ahead of this thread's later reads. A fence would also wait for its earlier writes.
HPS_FN u32 increment_acquiring(u32* count, u32 last) {
  u32 before;
  asm volatile("atom.acquire.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(count), "r"(last) : "memory");
  return before;
}
#endif

// Waits for a block that is running. Only a bug could make that take minutes, and a trap is better
// than a hang.
HPS_FN u64 await_at_least(const u64* word, u64 least_value) {
  constexpr i64 kPatience = 300'000'000'000;
  if (const u64 value = *(const volatile u64*)word; value >= least_value) return value;
  for (const i64 start = now();;) {
    if (const u64 value = *(const volatile u64*)word; value >= least_value) return value;
    if (now() - start > kPatience) __trap();
  }
}

// The word that says to give up is in host memory, so a wait this short does not read it.
constexpr i64 kUsualWait = 100'000;

// The fault that follows from the peer's answer to `mine`, or 0.
HPS_FN i64 wait_for(const Meeting& meeting, i64 channel, i64 peer, Signal mine) {
  const u64* word = meeting.word(channel, meeting.own, peer, mine);
  for (const i64 start = now();;) {
    const i64 waited = now() - start;
    const Signal theirs = {load_acquire(word)};
    const bool has_ended = meeting.ends_wait(mine, theirs);
    meeting.show_wait(peer, waited, has_ended);
    if (has_ended) return meeting.verdict(peer, mine, theirs);
    if (waited <= kUsualWait) continue;
    // A peer that is in another call may not use this channel. Another channel has then found out.
    if (const i64 found = *(volatile i64*)meeting.fault.word; is_fatal(found)) return found;
    if (waited > meeting.patience || *meeting.aborted) return meeting.verdict(peer, mine, theirs);
  }
}

}  // namespace heterps
