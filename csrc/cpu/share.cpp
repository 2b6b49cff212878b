// The counts in the shares of an all-to-all call.
#include <cstring>

#include "../common/share_ops.h"
#include "registry.h"

namespace heterps::cpu {
namespace {

void write_counts(const Context&, const WriteCountsOp& op) { op(); }

void read_counts(const Context&, const ReadCountsOp& op) { op(); }

}  // namespace

std::optional<Operation> find_share_operation(const Request& request) {
  HPS_OFFER(write_counts)
  HPS_OFFER(read_counts)
  return std::nullopt;
}

}  // namespace heterps::cpu
