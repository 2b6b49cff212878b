// The barrier among GPUs that share memory, the clock, and the seals. Each is one block.
#include "wait.cuh"

using namespace heterps;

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
  const Signal mine = op.signal(*op.rounds + 1, *op.fault.word);
  if (op.linked(peer)) store_release(op.word(0, peer, op.own, mine), mine.bits);
  __syncthreads();  // Every signal leaves before any thread starts to spin.
  verdicts[peer] = op.linked(peer) ? wait_for(op, 0, peer, mine) : 0;
  __syncthreads();
  if (peer != 0) return;
  for (i64 each = 0; each < op.count; ++each) op.report(verdicts[each]);
  ++*op.rounds;
  op.clock.end(kInnerExchange, start);
  op.clock.end(kInnerBarrier, now());
}
