// The CPU backend's operations, by name. This is all that the Python binding sees of them.
#pragma once

#include <cstddef>
#include <string>

namespace heterps::cpu {

struct Context {
  int threads;  // At least 1.
  int dim;      // The one that the operation was found with.
};

struct Operation {
  void (*run)(const Context&, const void* op);  // `op` need not be aligned.
  size_t bytes;                                 // The size of what `op` points to.
  std::string structure;  // The unqualified name of its type, such as "ExpandOp".
};

// `element` and `rule` name structures of csrc/common, and matter only to the operations that are
// specialized on them. Throws std::invalid_argument for an unknown name or a dim out of range.
Operation find_operation(const std::string& name, int dim, const std::string& element,
                         const std::string& rule);

}  // namespace heterps::cpu
