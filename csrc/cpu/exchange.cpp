// Moving keys and rows between ranks, and the barrier between the phases of that.
#include <utility>
#include <vector>

#include "../common/exchange_ops.h"
#include "../common/row.h"
#include "stored_row.h"
#include "wait.h"

namespace heterps::cpu {
namespace {

// A peer's core has the lines of a window, so a write must ask for them this far ahead.
constexpr i64 kBytesAhead = kAhead * kLineBytes;

// Calls body(part, begin, end) on runs that cover the first `count` items, each within one part.
template <class Body>
void for_runs(const Context& context, const Parts& parts, i64 count, Body body) {
  for_ranges(context, count, count, [&](i64 begin, i64 end) {
    while (begin < end) {
      const i32 part = parts.part_of((i32)begin);
      const i64 stop = least<i64>(parts.starts[part + 1], end);
      body(part, (i32)begin, (i32)stop);
      begin = stop;
    }
  });
}

// Each thread counts its share of the keys, and then packs it.
void partition(const Context& context, const PartitionOp& given) {
  const i64 count = given.list.size();
  const int threads = threads_for(context, count / 2);
  const i64 stride = given.parts + kLineBytes / sizeof(i32);  // No line has two threads' cursors.
  std::vector<i32> cursors(threads * stride);
  for_shares(context, threads, count, [&](i64 share, i64 begin, i64 end) {
    const PartitionOp op = given;
    i32* mine = &cursors[share * stride];
    for (i64 i = begin; i < end; ++i) ++mine[op.slots[i] = op.part(i)];
  });
  i32 total = given.starts[0] = 0;
  for (i64 part = 0; part < given.parts; given.starts[++part] = total) {
    for (int share = 0; share < threads; ++share) {
      total += std::exchange(cursors[share * stride + part], total);
    }
  }
  for_shares(context, threads, count, [&](i64 share, i64 begin, i64 end) {
    const PartitionOp op = given;
    i32* mine = &cursors[share * stride];
    for (i64 i = begin; i < end; ++i) {
      const i32 slot = mine[op.slots[i]]++;
      prefetch_to_write((const char*)(op.packets + slot) + kBytesAhead);
      op.pack((i32)i, slot);
    }
  });
}

void survey(const Context&, const SurveyOp& op) {
  op.starts[0] = 0;
  for (i64 peer = 0; peer < op.count; ++peer) {
    op.starts[peer + 1] = (i32)least<i64>(op.starts[peer] + op.visit(peer), op.bound);
  }
}

void receive_keys(const Context& context, const ReceiveKeysOp& given) {
  const Parts& from = given.from;
  for (i64 part = 0; part < from.count; ++part) from.count_bytes(part, sizeof(Packet));
  const bool lost = is_fatal(*given.fault.word);
  const i64 count = least<i64>(from.size(), given.bound);
  for_runs(context, from, count, [&](i32 part, i32 begin, i32 end) {
    const ReceiveKeysOp op = given;
    const Packet* packet = (const Packet*)from.at(part, begin, sizeof(Packet));
    for (i64 i = begin; i < end; ++i, ++packet) {
      prefetch((const char*)packet + kBytesAhead);
      op.unpack(i, lost ? Packet{0, 0, kPadding} : *packet);
    }
  });
}

void aim(const Context& context, const AimOp& given) {
  const Parts& from = given.from;
  std::vector<i64> bases(from.count);
  for (i32 part = 0; part < from.count; ++part) {
    from.count_bytes(part, 4 * given.dim);
    bases[part] = given.base(part);
  }
  // To fill in each item's part takes less time than to search for it.
  const auto parts = scratch<u16>(from.size());
  for_runs(context, from, from.size(),
           [&](i32 part, i32 begin, i32 end) { std::fill(&parts[begin], &parts[end], part); });
  for_ranges(context, given.cell_count(), given.cell_count(), [&](i64 begin, i64 end) {
    const AimOp op = given;
    auto base_of = [bases = bases.data(), parts = parts.get()](i32 at) { return bases[parts[at]]; };
    for (i64 i = begin; i < end; ++i) op.aim(i, base_of);
  });
}

void largest(const Context& context, const LargestOp& op) {
  for_items(context, op.size, op);
}

// Writes what a key with no row reads. It is rare, and so kept out of the loop over rows.
template <class Element>
__attribute__((noinline)) void read_absent(const SendRowsOp& op, int dim, i32 entry, float* out) {
  const bool missing = op.row_of(entry) == kMissing;
  std::fill_n(out, dim, missing && op.absent == kMarked ? not_a_number() : 0.0f);
  if constexpr (kCodeBits<Element> == 0) {
    if (!missing || op.absent != kInitial) return;
    const Table& table = op.located.group->tables[op.located.list.tables[entry]];
    if (!table.creates_on_pull()) return;
    const u64 stream = key_stream(table.seed, op.located.list.keys[entry]);
    for (int c = 0; c < dim; ++c) out[c] = rounded_initial_value<Element>(table, stream, c);
  }
}

template <class Dim>
HPS_FN void encode_row(Codec codec, const float* row, Dim dim, char* to) {
  if (codec == kBFloat16) {
    return for_columns(dim, [&](i64 c) { ((u16*)to)[c] = encode(kBFloat16, row[c], 0.0f); });
  }
  u32 peak = 0;
  for (i64 c = 0; c < dim; ++c) peak = std::max(peak, magnitude_bits(row[c]));
  *(u32*)to = peak;
  u16* codes = (u16*)(to + sizeof peak);
  for_columns(dim, [&](i64 c) { codes[c] = encode(kInt16, row[c], float_of(peak)); });
}

template <class Element, class Dim>
void send_runs(const Context& context, const SendRowsOp& given, Dim given_dim) {
  using Stored = typename Element::Stored;
  for_runs(context, given.to.parts, given.to.parts.size(), [&](i32 part, i32 begin, i32 end) {
    const SendRowsOp op = given;
    const Dim dim = given_dim;
    const Stored* vectors = op.vectors<Stored>();
    const auto width = stored_width<Element>(dim);
    const Codec codec = op.to.codec(part);
    const i64 bytes = op.to.row_bytes(part, dim);
    char* to = op.to.row(part, begin, dim);
    alignas(kLineBytes) float exact[kMaxDim];
    for (i64 item = begin; item < end; ++item, to += bytes) {
      if (item + kAhead < end) {
        const i64 next = op.row_of(op.entry(item + kAhead));
        if (next >= 0) prefetch_row(vectors + next * width, width);
        prefetch_to_write(to + kAhead * bytes, bytes);
      }
      float* out = codec == kExact ? (float*)to : exact;
      const i32 entry = op.entry(item);
      if (const i64 row = op.row_of(entry); row >= 0) {
        for_values<Element>(vectors + row * width, dim, [&](i64 c, float x) { out[c] = x; });
      } else {
        read_absent<Element>(given, dim, entry, out);
      }
      if (codec != kExact) encode_row(codec, exact, dim, to);
    }
  });
}

template <class Element>
void send_rows(const Context& context, const SendRowsOp& op) {
  const Wire& to = op.to;
  const i64 dim = context.dim;
  for (i64 part = 0; part < to.parts.count; ++part) to.count_bytes(part, dim);
  if constexpr (std::is_same_v<Element, Float32>) {
    if (!op.located.rows && !op.inverse && to.compression == kExact) {
      return for_runs(context, to.parts, to.parts.size(), [&](i32 part, i32 begin, i32 end) {
        const float* rows = op.vectors<float>() + begin * dim;
        memcpy(to.row(part, begin, dim), rows, 4 * dim * (end - begin));
      });
    }
  }
  with_dim<std::is_same_v<Element, Float32>>(
      dim, [&](auto fixed) { send_runs<Element>(context, op, fixed); });
}

void receive_rows(const Context& context, const ReceiveRowsOp& op) {
  const Wire& wire = op.from;
  const i64 dim = context.dim;
  for (i64 part = 0; part < wire.parts.count; ++part) wire.count_bytes(part, dim);
  for_runs(context, wire.parts, wire.parts.size(), [&](i32 part, i32 begin, i32 end) {
    const Codec codec = wire.codec(part);
    const i64 bytes = wire.row_bytes(part, dim);
    const char* from = wire.row(part, begin, dim);
    float* out = op.out + begin * dim;
    if (codec == kExact) return (void)memcpy(out, from, bytes * (end - begin));
    if (codec == kBFloat16) {
      return for_columns(dim * (end - begin),
                         [&](i64 c) { out[c] = decode(kBFloat16, ((const u16*)from)[c], 0.0f); });
    }
    for (i32 item = begin; item < end; ++item, from += bytes, out += dim) {
      const float peak = *(const float*)from;
      const u16* codes = (const u16*)(from + sizeof peak);
      for_columns(dim, [&](i64 c) { out[c] = decode(kInt16, codes[c], peak); });
    }
  });
}

void add_count(const Context&, const AddCountOp& op) { op(); }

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
  HPS_OFFER(add_count)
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
