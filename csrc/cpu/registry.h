// How each family of operations offers its own to `find_operation`.
#pragma once

#include <optional>
#include <stdexcept>
#include <type_traits>
#include <typeinfo>

#include "../common/ctr.h"
#include "../common/element.h"
#include "operations.h"

namespace heterps::cpu {

struct Request {
  const std::string &name, &element, &rule;
};

// Each is defined in the file of its name, and returns nothing for another file's operation.
std::optional<Operation> find_batch_operation(const Request& request);
std::optional<Operation> find_index_operation(const Request& request);
std::optional<Operation> find_pull_operation(const Request& request);
std::optional<Operation> find_push_operation(const Request& request);
std::optional<Operation> find_search_operation(const Request& request);
std::optional<Operation> find_sample_operation(const Request& request);
std::optional<Operation> find_policy_operation(const Request& request);
std::optional<Operation> find_tier_operation(const Request& request);
std::optional<Operation> find_exchange_operation(const Request& request);
std::optional<Operation> find_share_operation(const Request& request);
std::optional<Operation> find_allreduce_operation(const Request& request);
std::optional<Operation> find_host_operation(const Request& request);
std::optional<Operation> find_host_disk_operation(const Request& request);

std::string unqualified_name(const std::type_info& type);

template <class Op>
Op argument_of(void (*run)(const Context&, const Op&));

template <auto kRun>
Operation operation_of() {
  using Op = decltype(argument_of(kRun));
  const auto run = [](const Context& context, const void* given) {
    Op op;
    memcpy((void*)&op, given, sizeof op);
    kRun(context, op);
  };
  return {run, sizeof(Op), unqualified_name(typeid(Op))};
}

// Returns find(Element()) for the element type that the request names.
template <class Find>
Operation with_element(const Request& request, Find find) {
#define HPS_TRY(Element) \
  if (request.element == #Element) return find(Element());
  HPS_FOR_EACH_ELEMENT(HPS_TRY)
#undef HPS_TRY
  throw std::invalid_argument("no element type named " + request.element);
}

// Returns find(Element(), (Rule*)nullptr) for the element type and the rule that it names.
template <class Find>
Operation with_rule(const Request& request, Find find) {
  return with_element(request, [&](auto element) -> Operation {
#define HPS_TRY(Rule) \
  if (request.rule == #Rule) return find(element, (Rule*)nullptr);
    HPS_FOR_EACH_RULE(HPS_TRY)
    if constexpr (std::is_same_v<decltype(element), Float32>) {
      HPS_FOR_EACH_CTR_RULE(HPS_TRY)
    }
#undef HPS_TRY
    throw std::invalid_argument("no rule named " + request.rule);
  });
}

// These return `op`, `op<Element>` or `op<Element, Rule>` if `request` asks for it.
#define HPS_OFFER(op) \
  if (request.name == #op) return operation_of<op>();

#define HPS_OFFER_BY_ELEMENT(op)                    \
  if (request.name == #op) {                        \
    return with_element(request, [](auto element) { \
      return operation_of<op<decltype(element)>>(); \
    });                                             \
  }

#define HPS_OFFER_BY_RULE(op)                                                              \
  if (request.name == #op) {                                                               \
    return with_rule(request, [](auto element, auto* rule) {                               \
      return operation_of<op<decltype(element), std::remove_pointer_t<decltype(rule)>>>(); \
    });                                                                                    \
  }

}  // namespace heterps::cpu
