// Adding to a residual, and its RMS norm. Both results are rounded once, from float32.
#pragma once

#include "allreduce_ops.h"

namespace heterps {

constexpr int kMaxHidden = 16384;

struct Norm {
  void* residual;
  void* weight;
  void* out;
  i64 eps;  // A float's bits.
};

// In the message, each row is padded to whole packs, and a span is whole rows.
struct AllreduceNormOp {
  AllreduceOp sum;
  Norm norm;
};

struct AddNormOp {
  void* x;
  i64 wide;  // Whether x is float32, whatever the others are.
  i64 rows;
  Norm norm;
};

template <class Element>
struct NormRows {
  using Sum = Values<Element>;

  const Norm& norm;
  int hidden;

  HPS_FN int packs() const { return ceil_div(hidden, Sum::kCount); }
  template <class Format = Element>
  HPS_FN Elements<Format> row(void* matrix, i64 number) const {
    return {(typename Format::Stored*)matrix + number * hidden, hidden};
  }
  HPS_FN Sum wide_values(void* matrix, i64 number, int pack) const {
    Pack parts[Sum::kInWord];
    for (int part = 0; part < Sum::kInWord; ++part) {
      parts[part] = row<Float32>(matrix, number).load(pack * Sum::kInWord + part);
    }
    return Sum::load_wide(parts, 1);
  }

  static HPS_FN float squares(const Sum& added) {
    float sum = 0;
    for (const float x : added.at) sum += x * x;
    return sum;
  }
  HPS_FN float scale(float squares) const {
    return 1 / sqrtf(squares / hidden + float_of(norm.eps));
  }
  HPS_FN void write_residual(i64 number, int pack, const Sum& added) const {
    row(norm.residual, number).store(pack, added.rounded());
  }
  HPS_FN void write_out(i64 number, int pack, Sum added, const Pack& weight, float scale) const {
    const Sum weights = Sum::of(weight);
    for (int k = 0; k < Sum::kCount; ++k) added.at[k] = added.at[k] * scale * weights.at[k];
    row(norm.out, number).store(pack, added.rounded());
  }
};

// finish(first, count, total) does those rows, where total(r, pack) is what to add to the r-th.
template <class Element, class ThreadBlock, class Finish>
HPS_FN void all_reduce_norm_span(const AllreduceNormOp& op, int ranks, int hidden,
                                 ThreadBlock& block, Finish finish) {
  const NormRows<Element> rows = {op.norm, hidden};
  const u32 width = rows.packs();
  const auto read = [&](u32 at) { return rows.row(op.sum.data, at / width).load(at % width); };
  const auto finish_rows = [&](u32 first, u32 packs, auto total) {
    finish(first / width, packs / width, [&](int r, int pack) { return total(r * width + pack); });
  };
  if (reduce_span<Element, true>(op.sum, ranks, block, read, finish_rows)) return;

  // The error may be raised only later, and until then `out` must not pass for a result.
  const u32 first = block.channel * op.sum.span;
  block.each(least(op.sum.span, op.sum.packs - first), [&](int j) {
    rows.row(op.norm.out, (first + j) / width).store(j % width, {{~0u, ~0u, ~0u, ~0u}});
  });
}

}  // namespace heterps
