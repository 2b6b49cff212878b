// Moving keys and rows between ranks, and the barrier between the phases of that.
#include <numeric>
#include <vector>

#include "../common/exchange_ops.h"
#include "../common/row.h"
#include "stored_row.h"
#include "wait.h"

namespace heterps::cpu {
namespace {

void partition(const Context& context, const PartitionOp& op) {
  const i64 count = op.list.size();
  for_items(context, count, [&](i64 i) { op.slots[i] = op.part(i); });
  std::fill_n(op.starts, op.parts + 1, 0);
  for (i64 i = 0; i < count; ++i) ++op.starts[op.slots[i] + 1];
  std::partial_sum(op.starts, op.starts + op.parts + 1, op.starts);
  std::vector<i32> cursors(op.starts, op.starts + op.parts);
  for (i32 i = 0; i < count; ++i) op.pack(i, cursors[op.slots[i]]++);
}

void survey(const Context&, const SurveyOp& op) {
  op.starts[0] = 0;
  for (i64 peer = 0; peer < op.count; ++peer) {
    op.starts[peer + 1] = (i32)least<i64>(op.starts[peer] + op.visit(peer), op.bound);
  }
}

void receive_keys(const Context& context, const ReceiveKeysOp& op) {
  for_items(context, std::max(op.bound, op.from.count), op);
}

void aim(const Context& context, const AimOp& op) {
  for_items(context, std::max<i64>(op.from.size(), op.from.count), op);
}

void largest(const Context& context, const LargestOp& op) {
  for_items(context, op.size, op);
}

// Calls body(item, the codec of its part, its place on the wire) for each item.
template <class Body>
void for_rows(const Context& context, const Wire& wire, Body body) {
  for (i64 part = 0; part < wire.parts.count; ++part) wire.count_bytes(part, context.dim);
  for_items(context, wire.parts.size(), [&](i64 item) {
    const i32 part = wire.parts.part_of((i32)item);
    body((i32)item, wire.codec(part), wire.row(part, (i32)item, context.dim));
  });
}

template <class Element>
void read_row(const SendRowsOp& op, int dim, i32 item, float* __restrict out) {
  using Stored = typename Element::Stored;
  const Stored* vectors = op.vectors<Stored>();
  const i64 width = stored_width<Element>(dim);
  if (item + kAhead < op.to.parts.size()) {
    const i64 next = op.row_of(op.entry(item + kAhead));
    if (next >= 0) prefetch(vectors + next * width, width * sizeof(Stored));
  }
  const i32 entry = op.entry(item), row = op.row_of(entry);
  if (row >= 0) {
    for_values<Element>(vectors + row * width, dim, [&](i64 c, float value) { out[c] = value; });
    return;
  }
  std::fill_n(out, dim, row == kMissing && op.absent == kMarked ? not_a_number() : 0.0f);
  if constexpr (kCodeBits<Element> == 0) {
    if (row != kMissing || op.absent != kInitial) return;
    const Table& table = op.located.group->tables[op.located.list.tables[entry]];
    if (!table.creates_on_pull()) return;
    const u64 stream = key_stream(table.seed, op.located.list.keys[entry]);
    for (int c = 0; c < dim; ++c) out[c] = rounded_initial_value<Element>(table, stream, c);
  }
}

template <class Element>
void send_rows(const Context& context, const SendRowsOp& op) {
  const int dim = context.dim;
  for_rows(context, op.to, [&](i32 item, Codec codec, char* to) {
    if (codec == kExact) return read_row<Element>(op, dim, item, (float*)to);
    float row[kMaxDim];
    read_row<Element>(op, dim, item, row);
    u32 peak = 0;
    if (codec == kInt16) {
      for (int c = 0; c < dim; ++c) peak = std::max(peak, magnitude_bits(row[c]));
      *(u32*)to = peak;
      to += sizeof peak;
    }
    for (int c = 0; c < dim; ++c) ((u16*)to)[c] = encode(codec, row[c], float_of(peak));
  });
}

void receive_rows(const Context& context, const ReceiveRowsOp& op) {
  const int dim = context.dim;
  for_rows(context, op.from, [&](i32 item, Codec codec, const char* from) {
    float* out = op.out + (i64)item * dim;
    if (codec == kExact) return (void)memcpy(out, from, 4 * dim);
    const float peak = codec == kInt16 ? *(const float*)from : 0.0f;
    const u16* codes = (const u16*)(codec == kInt16 ? from + sizeof peak : from);
    for (int c = 0; c < dim; ++c) out[c] = decode(codec, codes[c], peak);
  });
}

void tick(const Context&, const TickOp& op) { op(now()); }

void barrier(const Context&, const BarrierOp& op) {
  op.clock.end(kInnerExchange, now());
  attend(op);
  op.clock.end(kInnerBarrier, now());
}

void seal(const Context&, const SealOp& op) { op(); }

}  // namespace

std::optional<Operation> find_exchange_operation(const Request& request) {
  HPS_OFFER(partition)
  HPS_OFFER(survey)
  HPS_OFFER(receive_keys)
  HPS_OFFER(aim)
  HPS_OFFER(largest)
  if (request.name == "send_rows" && request.element == "Float64") {
    return operation_of<send_rows<Float64>>();
  }
  HPS_OFFER_BY_READ_ELEMENT(send_rows)
  HPS_OFFER(receive_rows)
  HPS_OFFER(barrier)
  HPS_OFFER(tick)
  HPS_OFFER(seal)
  return std::nullopt;
}

}  // namespace heterps::cpu
