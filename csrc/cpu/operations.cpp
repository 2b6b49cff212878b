// Finds an operation by asking each family for it.
#include "operations.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "../common/norm.h"
#include "registry.h"

namespace heterps::cpu {

std::string unqualified_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  if (!name) throw std::bad_alloc();
  return strrchr(name.get(), ':') + 1;
}

Operation find_operation(const std::string& name, int dim, const std::string& element,
                         const std::string& rule) {
  const bool norms = name == "all_reduce_norm" || name == "add_norm";
  if (dim < 1 || dim > (norms ? kMaxHidden : kMaxDim)) {
    throw std::invalid_argument("dim is out of range");
  }
  constexpr std::optional<Operation> (*kFamilies[])(const Request&) = {
      find_batch_operation,  find_index_operation,     find_pull_operation,
      find_push_operation,   find_search_operation,    find_sample_operation,
      find_policy_operation, find_tier_operation,      find_exchange_operation,
      find_share_operation,  find_allreduce_operation, find_host_operation,
      find_host_disk_operation};
  for (const auto find : kFamilies) {
    if (const auto found = find({name, element, rule})) return *found;
  }
  throw std::invalid_argument("no operation named " + name);
}

}  // namespace heterps::cpu
