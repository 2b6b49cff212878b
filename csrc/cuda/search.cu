// Scanning a table's rows for those that beat each query's worst match. A warp gathers a tile of
// rows into its registers, and multiplies it by all queries on the tensor cores, in float16.
//
// A quad is four neighbouring lanes. In each step of 16 columns it holds one query or two rows, and
// each of its lanes four columns. The instruction takes those for other columns, but for the same
// others in both factors.
#include "../common/search_ops.h"
#include "block.cuh"

using namespace heterps;

using Element = HPS_ELEMENT;
using Stored = Element::Stored;
constexpr int kDim = HPS_DIM;

// A warp holds a row of up to 8 steps whole, and reads a longer one again for each query tile.
constexpr int kRowSteps = (kDim + 15) / 16;
constexpr int kHeldSteps = kRowSteps <= 8 ? kRowSteps : 4;
constexpr int kRowParts = (kRowSteps + kHeldSteps - 1) / kHeldSteps;
constexpr int kPaddedSteps = kRowParts * kHeldSteps;

// One instruction takes 16 rows and 8 queries. A lane has 32 products of each tile.
constexpr int kRowPairs = kRowSteps <= 4 ? 2 : 1, kQuadRows = 2 * kRowPairs;
constexpr int kTileRows = 8 * kQuadRows;
constexpr int kOctets = 8 / kRowPairs, kTileQueries = 8 * kOctets;

// The host pads the queries to a multiple of this count, and their columns to a multiple of that.
constexpr int kPaddedQueries = 64, kPaddedColumns = 64;
static_assert(kPaddedQueries % kTileQueries == 0, "");
static_assert(kPaddedSteps * 16 < kDim + kPaddedColumns, "");

// A lane loads this many slots at once.
constexpr int kLaneSlots = 4, kWarpSlots = 32 * kLaneSlots;

// Both factors have a norm of at most 1, and each is rounded to 11 bits. The sums are truncated.
constexpr float kCosineError = 0x1.04p-10f + kDim * 0x1p-22f;

#ifdef __CUDA_ARCH__
HPS_FN u32 two_halves(float low, float high) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

HPS_FN void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 queries) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(queries.x), "r"(queries.y));
}

// It has memory fetch all 256 bytes around them at once, which gains 4% on rows of that size.
HPS_FN Four four_of_wide_row(const float* at) {
  Four four;
  float* to = four.items;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "l"(at));
  return four;
}
#else
HPS_FN Four four_of_wide_row(const float* at) { return four_at<Float32>(at, 4, 0); }
#endif

HPS_FN int quad() { return warp_lane() / 4; }
HPS_FN int quad_lane() { return warp_lane() % 4; }

template <class T>
HPS_FN T quad_sum(T value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

template <class Factor>
HPS_FN uint2 as_halves(const Four& four, Factor factor) {
  return {two_halves(four.items[0] * factor, four.items[1] * factor),
          two_halves(four.items[2] * factor, four.items[3] * factor)};
}

// A quad for each query, the padding included. `normalized` is [octet][step][lane].
HPS_KERNEL begin_search(BeginSearchOp op) {
  const BestRows& search = op.search;
  const i64 query = grid_thread() / 4;
  const bool is_real = query < search.count;
  auto four = [&](int step) {
    const int column = is_real ? 16 * step + 4 * quad_lane() : kDim;
    return four_at<Float32>(search.queries + query * kDim, kDim, column);
  };
  double squares = 0;
  for (int step = 0; step < kRowSteps; ++step) {
    for (const float value : four(step).items) squares += (double)value * value;
  }
  squares = quad_sum(squares);
  double factor = 0;
  if (quad_lane() == 0 && is_real) factor = op.begin(query, squares);
  if (quad_lane() == 0 && !is_real) search.cutoffs[query] = not_a_number();
  factor = quad_sum(factor);
  uint2* normalized = (uint2*)op.normalized + query / 8 * kPaddedSteps * 32 + warp_lane();
  for (int step = 0; step < kPaddedSteps; ++step) {
    normalized[32 * step] = factor ? as_halves(four(step), factor) : uint2{0, 0};
  }
  for (i64 place = quad_lane(); is_real && place < search.k; place += 4) {
    op.clear_result(query, place);
  }
}

struct ScanOp {
  BestRows search;
  SearchedRows rows;
  const void* normalized;
  i64 span;     // A warp takes this many slots at a time, and at most kWarpSlots.
  i64 sharers;  // This many warps take the same rows, and share out the queries.
};

struct alignas(16) QueuedRow {
  const Stored* vector;
  i64 key;
};

// A lane's part of a tile. Its row r is the tile's row 8 * r + quad().
struct RowTile {
  const Stored* vectors[kQuadRows];
  Four values[kQuadRows][kHeldSteps];
  uint2 halves[kQuadRows][kHeldSteps];
  // Of the parts that have been measured. They are NaN for an absent row, which passes no test.
  float squares[kQuadRows], norms[kQuadRows];
  float shrinkage[kQuadRows];  // The norm before the latest part, over that after it.

  HPS_FN RowTile(const QueuedRow* rows, int count) {
    for_each<kQuadRows>([&](int r) {
      vectors[r] = rows[least(8 * r + quad(), count - 1)].vector;
      squares[r] = norms[r] = 8 * r + quad() < count ? 0 : not_a_number();
    });
  }

  template <class Body>
  HPS_FN void for_fours(Body body) {
    for_each<kQuadRows>([&](int r) { for_each<kHeldSteps>([&](int step) { body(r, step); }); });
  }
  HPS_FN void load(int part) {
    for_fours([&](int r, int step) {
      const int column = 16 * (kHeldSteps * part + step) + 4 * quad_lane();
      if (sizeof(Stored) == sizeof(float) && kDim % 64 == 0) {
        values[r][step] = four_of_wide_row((const float*)vectors[r] + column);
      } else {
        values[r][step] = four_at<Element>(vectors[r], kDim, column);
      }
    });
  }
  HPS_FN void measure() {
    for_fours([&](int r, int step) {
      for (const float value : values[r][step].items) squares[r] = fmaf(value, value, squares[r]);
    });
    for_each<kQuadRows>([&](int r) {
      const float norm = norm_bound(quad_sum(squares[r]));
      shrinkage[r] = norm < infinity() ? norms[r] / norm : 0, norms[r] = norm;
    });
  }
  // A row whose squares overflow becomes zeros, and its infinite norm passes every test.
  HPS_FN void normalize() {
    for_fours([&](int r, int step) { halves[r][step] = as_halves(values[r][step], 1 / norms[r]); });
  }
};

HPS_FN void scan_tile(const ScanOp& op, const QueuedRow* rows, int count, int share) {
  const BestRows& search = op.search;
  RowTile tile(rows, count);
  if (kRowParts == 1) tile.load(0), tile.measure(), tile.normalize();
  const int stride = kTileQueries * op.sharers;
  for (int first = kTileQueries * share; first < search.count; first += stride) {
    const uint2* queries = (const uint2*)op.normalized + first / 8 * kPaddedSteps * 32;
    float sums[kOctets][kRowPairs][4];
    // Calls body(bit, sum, the lane's row, the query in the tile).
    auto for_sums = [&](auto body) {
      for_each<32>([&](int bit) {
        const int octet = bit / (4 * kRowPairs), r = bit / 2 % kQuadRows;
        body(bit, sums[octet][r / 2][bit % 4], r, 8 * octet + 2 * quad_lane() + bit % 2);
      });
    };
    for_sums([&](int, float& sum, int, int) { sum = kRowParts == 1 ? kCosineError : 0; });
#pragma unroll 1
    for (int part = 0; part < kRowParts; ++part) {
      if (kRowParts > 1) {
        tile.load(part);
        if (first < stride) {  // The first queries find the norms too, which saves reading twice.
          tile.measure();
          for_sums([&](int, float& sum, int r, int) { sum *= tile.shrinkage[r]; });
        }
        tile.normalize();
      }
      for_each<kHeldSteps>([&](int step) {
        for_each<kOctets>([&](int octet) {
          const uint2 octets = queries[32 * (kPaddedSteps * octet + kHeldSteps * part + step) +
                                       warp_lane()];
          for_each<kRowPairs>([&](int pair) {
            multiply_add(sums[octet][pair], tile.halves[2 * pair][step],
                         tile.halves[2 * pair + 1][step], octets);
          });
        });
      });
    }
    if (kRowParts > 1) for_sums([&](int, float& sum, int, int) { sum += kCosineError; });
    auto passes = [&](float sum, int r, int query) {
      return sum * tile.norms[r] >= search.cutoffs[first + query];
    };
    bool any = false;
    for_sums([&](int, float sum, int r, int query) { any |= passes(sum, r, query); });
    u32 passing = 0;
    if (any) {
      for_sums([&](int bit, float sum, int r, int q) { passing |= (u32)passes(sum, r, q) << bit; });
    }
    for (; passing; passing &= passing - 1) {
      const int bit = __ffs(passing) - 1;
      const QueuedRow row = rows[8 * (bit / 2 % kQuadRows) + quad()];
      const i64 query = first + 8 * (bit / (4 * kRowPairs)) + 2 * quad_lane() + bit % 2;
      const Match match = search.scored<Element>(query, row.key, row.vector, kDim);
      if (!search.wants(query, match)) continue;
      const i32 place = atomicAdd(&search.states[query].count, 1);
      if (place < search.capacity) search.matches[query * search.capacity + place] = match;
      else search.failed[query] = true, search.states[query].count = search.capacity;
    }
    __syncwarp();
  }
}

// The grid has a multiple of op.sharers warps.
HPS_KERNEL_FITTING(2) scan_rows(ScanOp op) {
  follow();
  __shared__ QueuedRow queues[kWarps][kTileRows + kWarpSlots];
  QueuedRow* queue = queues[block_warp()];
  const RowFinder<Element> finder(op.rows, kDim);
  const int warp = grid_thread() / 32, sharers = op.sharers;
  const i64 stride = op.span * ((int)(grid_threads() / 32) / sharers);
  int queued = 0;
  for (i64 start = op.rows.begin + op.span * (warp / sharers); start < op.rows.end;
       start += stride) {
    const i64 end = least(start + op.span, op.rows.end);
    Slot slots[kLaneSlots] = {};
    for_each<kLaneSlots>([&](int i) {
      const i64 at = start + 32 * i + warp_lane();
      if (at < end) slots[i] = recast<Slot>(__ldcs((const uint4*)(finder.slots + at)));
    });
    for_each<kLaneSlots>([&](int i) {
      const Stored* vector = finder.vector(slots[i]);
      const u32 having = __ballot_sync(kWholeWarp, vector != nullptr);
      const int place = queued + __popc(having & lanes_below(warp_lane()));
      if (vector) queue[place] = {vector, slots[i].key};
      queued += __popc(having);
    });
    __syncwarp();
    const bool is_last = start + stride >= op.rows.end;
    while (queued >= kTileRows || (queued && is_last)) {
      const int count = least(queued, kTileRows);
      scan_tile(op, queue + (queued -= count), count, warp % sharers);
    }
    __syncwarp();
  }
}
