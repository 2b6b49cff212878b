// What saving and loading do in host memory, the hosts' barrier, and the check for room.
#include "../common/host_ops.h"
#include "parallel.h"
#include "registry.h"
#include "wait.h"

namespace heterps::cpu {
namespace {

void owners(const Context& context, const OwnersOp& op) {
  for_items(context, op.count, [&](i64 i) { op.ranks[i] = owner_of(op.keys[i], op.world); });
}

void copy_rows(const Context& context, const CopyRowsOp& op) {
  const i64 bytes = op.row_bytes;
  for_ranges(context, op.count, op.count, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch(op.column + op.rows[i + kAhead] * bytes, bytes);
      char *own = op.column + op.rows[i] * bytes, *packed = op.packed + i * bytes;
      if (op.rows[i] < 0) continue;
      memcpy(op.scattering ? own : packed, op.scattering ? packed : own, bytes);
    }
  });
}

void meet(const Context&, const MeetOp& op) {
  i64* own = op.rounds + op.own * op.stride;
  __atomic_store_n(own, op.round, __ATOMIC_RELEASE);
  wake_all(low_half(own));
  const i64 deadline = now() + op.patience;
  for (i64 peer = 0; peer < op.count; ++peer) {
    const i64* round = op.rounds + peer * op.stride;
    op.arrived[peer] = wait_until(deadline, low_half(round), nullptr, [&] {
      return __atomic_load_n(round, __ATOMIC_ACQUIRE) >= op.round;
    });
  }
}

void check_room(const Context& context, const CheckRoomOp& op) {
  const TableGroup& group = *op.target.group;
  const i32* rows = op.target.rows;
  const i64 count = op.target.list.size();
  i64 wanted = 0;
  for_ranges(context, count, count / 8, [&](i64 begin, i64 end) {
    // Usually no key is missing, so a vectorized loop rules out many keys at a time.
    constexpr i64 kScanned = 256;
    i64 own = 0;
    for (i64 first = begin; first < end; first += kScanned) {
      const i64 last = least(first + kScanned, end);
      i32 missing = 0;
      for (i64 i = first; i < last; ++i) missing += rows[i] == kMissing;
      if (!missing) continue;
      for (i64 i = first; i < last; ++i) own += op.target.wants_row(group, i);
    }
    atomic_add(&wanted, own);
  });
  if (group.counts->rows + wanted > row_limit(group)) *op.stop = 1;
}

}  // namespace

std::optional<Operation> find_host_operation(const Request& request) {
  HPS_OFFER(owners)
  HPS_OFFER(copy_rows)
  HPS_OFFER(meet)
  HPS_OFFER(check_room)
  return std::nullopt;
}

}  // namespace heterps::cpu
