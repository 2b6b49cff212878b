// The Python binding of the CPU backend: each operation by name, called with its words.
#include <pybind11/pybind11.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch.h"
#include "operations.h"
#include "worker.h"

namespace py = pybind11;

namespace heterps::cpu {
namespace {

py::cpp_function operation(const std::string& name, int dim, const std::string& element,
                           const std::string& rule) {
  const Operation found = find_operation(name, dim, element, rule);
  return py::cpp_function([=](int threads, const py::tuple& arguments, const py::object& worker) {
    std::vector<i64> words(found.bytes / sizeof(i64));
    if (arguments.size() != words.size()) throw std::length_error("wrong number of words");
    for (size_t i = 0; i < words.size(); ++i) words[i] = arguments[i].cast<i64>();
    const Context context{std::max(threads, 1), dim};
    if (!worker.is_none()) {
      return worker.cast<Worker&>().add([=, run = found.run] { run(context, words.data()); });
    }
    py::gil_scoped_release unlocked;
    found.run(context, words.data());
  });
}

int launch(const KernelLauncher& launcher, u64 kernel, u32 blocks, u64 stream, bool early,
           const py::tuple& arguments) {
  i64 words[512];  // A kernel's parameters take 4 KiB at most.
  if (arguments.size() > std::size(words)) throw std::length_error("too many words");
  size_t count = 0;
  for (const py::handle word : arguments) words[count++] = word.cast<i64>();
  py::gil_scoped_release unlocked;  // The driver waits while its queue is full.
  return launcher.launch(kernel, blocks, stream, early, words, count * sizeof(i64));
}

}  // namespace
}  // namespace heterps::cpu

PYBIND11_MODULE(_cpu, module) {
  using heterps::cpu::Worker;
  py::class_<Worker>(module, "Worker")
      .def(py::init<>())
      .def("signal",
           [](Worker& worker, int eventfd) { worker.add([=] { eventfd_write(eventfd, 1); }); });
  using heterps::u32, heterps::u64;
  py::class_<heterps::cpu::KernelLauncher>(module, "KernelLauncher")
      .def(py::init<u64, u64, u64, u64, u64, u32>())
      .def("launch", &heterps::cpu::launch);
  module.def("operation", &heterps::cpu::operation, py::arg("name"), py::arg("dim"),
             py::arg("element"), py::arg("rule"));
}
