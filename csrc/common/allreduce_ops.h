// The dense allreduce, as both backends run it. heterps/backend/allreduce_ops.py launches it.
//
// A message is a list of packs, cut into equal spans. On each rank, one thread block takes one span
// from start to end; on a CPU, all threads together act as that block. It reads only what the
// peers' blocks for that span wrote, so it waits for those alone, on a channel of their own.
//
// A rank writes only its own memory: its terms, which are a copy of its input, and its sums.
// Every call has a meeting, and to pass it shows that all peers have left the call before.
#pragma once

#include "barrier.h"
#include "pack.h"

namespace heterps {

constexpr int kMostRanks = 8;

enum Steps : i64 {
  kOneShot,  // Each rank adds up all of the terms.
  kTwoShot,  // Each owner adds up its share, and all gather the sums.
  kScatter,  // The first half of that, after which the host has the nodes' sums added up.
  kGather,   // The second half.
};

// Goes between nodes ahead of the sums. Each node fills in its own and has zeros for the others,
// so adding them up gives all of them.
struct NodeSeal {
  float fault, rank, call_high, call_low;
};

// A span is dealt out to the owners in runs of a warp's width, so a block reads from all at once.
struct Deal {
  static constexpr u32 kRun = 32;

  i64 owners;
  i64 inverse;  // 2^32 / owners, rounded up.
  i64 own;      // Which of them this rank is, or -1.

  HPS_FN u32 cycle(u32 pack) const { return (u64)(pack / kRun) * inverse >> 32; }
  HPS_FN u32 owner(u32 pack) const { return pack / kRun - cycle(pack) * (u32)owners; }
  HPS_FN u32 slot(u32 pack) const { return cycle(pack) * kRun + pack % kRun; }
  HPS_FN u32 own_pack(u32 slot) const {
    return (slot / kRun * (u32)owners + (u32)own) * kRun + slot % kRun;
  }
};

struct AllreduceOp {
  Meeting meeting;
  // Peers may still be reading a one-shot's terms when the next call writes its own. So calls
  // alternate between two areas, and this says which is next. Each channel has its own copy, so no
  // lock is needed.
  i64* turns;
  i64 channels;
  Deal deal;
  Pack* sums[kMostRanks];  // By owner.
  NodeSeal* seals;
  i64 nodes;
  i64 node;
  Pack* terms[kMostRanks];  // By rank.
  i64 area;  // The packs in each area. It is 0 if the terms are the inputs themselves.
  Steps steps;
  i64 packs;
  i64 span;
  i64 share;  // An owner's slots for each span.
  i64 slots;  // And for all.
  i64 divisor;
  void* data;
  i64 count;

  template <class Element>
  HPS_FN Pack result(Values<Element> sum) const {
    const float by = divisor;
    if (divisor & (divisor - 1)) {
      for (float& x : sum.at) x /= by;
    } else {  // Then this is as exact, and cheaper.
      for (float& x : sum.at) x *= 1 / by;
    }
    return sum.rounded();
  }
  HPS_FN Pack result(const Pack& finished) const { return finished; }

  // A fault is permanent, so its field stays 0 until there is one, and any block may write it.
  HPS_FN void seal(i64 which) const {
    const u32 call = which == node ? meeting.call : 0;
    seals[which].rank = which == node ? meeting.ranks[meeting.own] : 0;
    seals[which].call_high = call >> 16;
    seals[which].call_low = call & 0xFFFF;
  }
  HPS_FN void seal_fault(Signal failed) const {
    if (steps == kScatter) seals[node].fault = failed.fault();
  }
  HPS_FN i64 open_seal(i64 which) const {
    const NodeSeal theirs = seals[which];
    const u32 call = meeting.call;
    if (theirs.fault != 0) return bounded(theirs.fault) | kLate;
    const bool same = theirs.call_high == call >> 16 && theirs.call_low == (call & 0xFFFF);
    return same ? 0 : blamed(kOutOfStep, bounded(theirs.rank) % (1 << 19));
  }
  // A collective of unequal lengths may leave anything.
  static HPS_FN i64 bounded(float x) { return x >= 0 && x < 0x1p24f ? (i64)x : 0; }
};

// Calls finish(first, packs, total) with the block's span, where total(j) gives the sum of its j-th
// pack: as Values, or as the finished Pack if two shots are not `kWide`. read(p) is a pack of the
// input. Returns false after a fault, without having called `finish`.
template <class Element, bool kWide, class ThreadBlock, class Read, class Finish>
HPS_FN bool reduce_span(const AllreduceOp& op, int ranks, ThreadBlock& block, Read read,
                        Finish finish) {
  using Sum = Values<Element>;
  const i64 first = block.channel * op.span, terms = block.turn * op.area + first;
  const i64 slots = block.channel * op.share;
  const int packs = least(op.span, op.packs - first);
  const Deal& deal = op.deal;
  const auto sum = [&](int j) {
    Sum total = Sum::of(op.terms[0][terms + j]);
    for (int rank = 1; rank < ranks; ++rank) total.add(Sum::of(op.terms[rank][terms + j]));
    return total;
  };
  const auto gathered = [&](int j) {
    const Pack* from = op.sums[deal.owner(j)] + slots + deal.slot(j);
    if constexpr (kWide) {
      return Sum::load_wide(from, op.slots);
    } else {
      return *from;
    }
  };

  if (op.steps == kGather) {
    // A collective that the host has aborted leaves rubbish.
    block.check(op.nodes, [&](int which) {
      return *op.meeting.aborted ? kAborted : deal.own < 0 ? 0 : op.open_seal(which);
    });
  } else {
    if (op.area && !block.failed) {
      Pack* own = op.terms[op.meeting.own] + terms;
      block.move(
          packs, [&](int j) { return read(first + j); },
          [&](int j, Pack value) { own[j] = value; });
    }
    if (!block.meet()) return false;
    if (op.steps == kOneShot) return finish(first, packs, sum), true;
    block.each(deal.own < 0 ? 0 : op.share, [&](int slot) {
      const int j = deal.own_pack(slot);
      if (j >= packs) return;
      Pack* to = op.sums[deal.own] + slots + slot;
      if constexpr (kWide) {
        sum(j).store_wide(to, op.slots);
      } else {
        *to = op.result(sum(j));
      }
    });
    if (op.steps == kScatter) {
      return block.each(block.channel ? 0 : op.nodes, [&](int which) { op.seal(which); }), true;
    }
  }
  if (!block.meet()) return false;
  return finish(first, packs, gathered), true;
}

// In place. Sums that stay within the node are rounded at once, so that the gather moves less.
template <class Element, class ThreadBlock>
HPS_FN void all_reduce_span(const AllreduceOp& op, int ranks, ThreadBlock& block) {
  const Elements<Element> tensor = {(typename Element::Stored*)op.data, op.count};
  const auto read = [&](i64 pack) { return tensor.load(pack); };
  const auto finish = [&](i64 first, int packs, auto total) {
    block.move(packs, total, [&](int j, auto value) { tensor.store(first + j, op.result(value)); });
  };
  if (op.steps == kOneShot || op.steps == kTwoShot) {
    reduce_span<Element, false>(op, ranks, block, read, finish);
  } else {
    reduce_span<Element, true>(op, ranks, block, read, finish);
  }
}

}  // namespace heterps
