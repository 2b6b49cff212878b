// The dense allreduce, and the norm after it. A message is one span.
#include <numeric>

#include "../common/norm.h"
#include "parallel.h"
#include "registry.h"
#include "wait.h"

namespace heterps::cpu {
namespace {

struct ThreadBlock {
  static constexpr i64 channel = 0;

  const Context& context;
  const AllreduceOp& op;
  const i64 turn = *op.turns;
  bool failed = *op.meeting.fault.word;

  ~ThreadBlock() { *op.turns = turn ^ (op.steps == kOneShot); }

  template <class Body>
  void each(i64 count, Body body) const { for_items(context, count, body); }

  template <class Load, class Store>
  void move(i64 count, Load load, Store store) const {
    each(count, [&](int j) { store(j, load(j)); });
  }

  template <class Find>
  void check(i64 count, Find find_fault) {
    for (i64 i = 0; i < count; ++i) op.meeting.report(find_fault(i));
  }

  // After a fault, both rows of signals tell of it, whichever a late peer comes to read.
  bool meet() {
    attend(op.meeting);
    const i64 fault = *op.meeting.fault.word;
    if (!fault) return true;
    for (int round = 0; round < 2; ++round) announce(op.meeting, op.meeting.signal(round, fault));
    op.seal_fault(op.meeting.signal(0, fault));
    return false;
  }
};

template <class Element>
void all_reduce(const Context& context, const AllreduceOp& op) {
  ThreadBlock block = {context, op};
  all_reduce_span<Element>(op, op.meeting.count, block);
}

template <class Element, class Total>
void norm_rows(const Context& context, const Norm& norm, i64 count, Total total) {
  using Sum = Values<Element>;
  const NormRows<Element> rows = {norm, context.dim};
  for_ranges(context, count, count * rows.packs(), [&](i64 begin, i64 end) {
    Sum added[kMaxHidden / Sum::kCount];
    for (i64 r = begin; r < end; ++r) {
      float squares[32] = {};  // Several sums, so that none is long.
      for (int pack = 0; pack < rows.packs(); ++pack) {
        added[pack] = total(r, pack);
        added[pack].add(Sum::of(rows.row(norm.residual, r).load(pack)));
        squares[pack % 32] += rows.squares(added[pack]);
        rows.write_residual(r, pack, added[pack]);
      }
      const float scale = rows.scale(std::accumulate(squares, squares + 32, 0.0f));
      for (int pack = 0; pack < rows.packs(); ++pack) {
        rows.write_out(r, pack, added[pack], rows.row(norm.weight, 0).load(pack), scale);
      }
    }
  });
}

template <class Element>
void all_reduce_norm(const Context& context, const AllreduceNormOp& op) {
  ThreadBlock block = {context, op.sum};
  const auto finish = [&](i64, i64 count, auto total) {
    norm_rows<Element>(context, op.norm, count, total);
  };
  all_reduce_norm_span<Element>(op, op.sum.meeting.count, context.dim, block, finish);
}

template <class Element>
void add_norm(const Context& context, const AddNormOp& op) {
  const NormRows<Element> rows = {op.norm, context.dim};
  norm_rows<Element>(context, op.norm, op.rows, [&](i64 r, int pack) {
    return op.wide ? rows.wide_values(op.x, r, pack)
                   : Values<Element>::of(rows.row(op.x, r).load(pack));
  });
}

}  // namespace

std::optional<Operation> find_allreduce_operation(const Request& request) {
  HPS_OFFER_BY_ELEMENT(all_reduce)
  HPS_OFFER_BY_ELEMENT(all_reduce_norm)
  HPS_OFFER_BY_ELEMENT(add_norm)
  return std::nullopt;
}

}  // namespace heterps::cpu
