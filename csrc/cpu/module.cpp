// The Python binding of kernels and programs. heterps/backend/_cpu.pyi describes it.
#include <sys/eventfd.h>

#include "dictionary.h"
#include "program.h"
#include "text_keys.h"
#include "worker.h"

namespace heterps::cpu {
namespace {

std::shared_ptr<Layout> make_layout(const std::string& name, size_t bytes, const py::list& fields) {
  if (bytes > kMostArgumentBytes) throw py::value_error(name + " is too large for a kernel");
  auto layout = std::make_shared<Layout>(Layout{name, bytes, {}});
  for (const py::handle item : fields) {
    const auto field = item.cast<py::tuple>();
    layout->fields.push_back({field[0], field[1].cast<size_t>(), field[2].cast<size_t>(),
                              field[3].cast<size_t>(), field[4].cast<bool>(),
                              field[5].cast<std::shared_ptr<Layout>>()});
  }
  return layout;
}

py::bytes pack(const Layout& layout, py::handle values) {
  std::string bytes(layout.bytes, '\0');
  layout.fill(bytes.data(), 0, values, nullptr);
  return bytes;
}

Kernel cpu_kernel(const std::string& name, int dim, const std::string& element,
                  const std::string& rule, const py::function& layout_of) {
  const Operation found = find_operation(name, dim, element, rule);
  const auto layout = layout_of(found.structure).cast<std::shared_ptr<Layout>>();
  if (layout->bytes != found.bytes) {
    throw py::import_error(found.structure + " has changed since heterps was built; build it again");
  }
  return {layout, found.run, dim};
}

Kernel gpu_kernel(std::shared_ptr<Layout> layout, std::shared_ptr<KernelLauncher> launcher,
                  u64 function, u32 early_blocks) {
  return {std::move(layout), nullptr, 0, std::move(launcher), function, early_blocks};
}

int launch_now(std::shared_ptr<Kernel> kernel, u64 queue, u32 blocks, py::handle arguments) {
  const Launch launch(std::move(kernel), blocks, arguments, false);
  py::gil_scoped_release unlocked;  // A GPU's driver waits too, while its queue is full.
  return launch.kernel->run(queue, blocks, launch.words.data());
}

int run_program(const Program& program, u64 queue, const py::list& given) {
  if (given.size() < program.parameter_count) throw py::value_error("too few parameters");
  std::vector<i64> parameters;
  parameters.reserve(given.size());
  for (const py::handle value : given) parameters.push_back(word_of(value));
  py::gil_scoped_release unlocked;
  return program.run(queue, parameters.data());
}

// The task holds no Python object, since the worker never takes the interpreter's lock.
void add_task(Worker& worker, std::shared_ptr<Kernel> kernel, py::handle arguments) {
  worker.add([operation = kernel->operation, dim = kernel->dim,
              words = Launch(kernel, 1, arguments, false).words] {
    operation({1, dim}, words.data());
  });
}

}  // namespace
}  // namespace heterps::cpu

PYBIND11_MODULE(_cpu, module) {
  using namespace heterps::cpu;
  using heterps::u32, heterps::u64;
  bind_text_keys(module);
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init(&make_layout))
      .def_readonly("size", &Layout::bytes)
      .def("pack", &pack);
  py::class_<KernelLauncher, std::shared_ptr<KernelLauncher>>(module, "KernelLauncher")
      .def(py::init<u64, u64, u64, u64, u64, u32>());
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def_static("on_cpu", &cpu_kernel)
      .def_static("on_gpu", &gpu_kernel)
      .def("launch", &launch_now);
  py::class_<Program>(module, "Program")
      .def(py::init<>())
      .def("add", &Program::add)
      .def("run", &run_program);
  py::class_<ColumnSorter>(module, "ColumnSorter")
      .def(py::init<const py::module_&>())
      .def("sort", &ColumnSorter::sort);
  py::class_<Worker>(module, "Worker")
      .def(py::init<>())
      .def("add", &add_task)
      .def("signal", [](Worker& worker, int eventfd) {
        worker.add([=] { eventfd_write(eventfd, 1); });
      });
}
