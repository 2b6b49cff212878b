// Sorts the tensors of a batch that is a dictionary into the lists that torch.cat joins.
// It reads them as Python objects, since nothing here links against libtorch.
#pragma once

#include <pybind11/pybind11.h>

namespace heterps::cpu {

namespace py = pybind11;

class ColumnSorter {
 public:
  explicit ColumnSorter(const py::module_& torch)
      : tensor_(torch.attr("Tensor")), strided_(torch.attr("strided")), int64_(torch.attr("int64")),
        int32_(torch.attr("int32")), float32_(torch.attr("float32")) {}

  // heterps/backend/_cpu.pyi describes it.
  py::object sort(const py::list& columns) const {
    py::list keys, counts, widths, lengths, weights;
    py::object device = py::none();
    py::ssize_t samples = -1;
    bool any_weights = false;
    for (const py::handle column : columns) {
      const bool is_ragged = PyTuple_Check(column.ptr()) || PyList_Check(column.ptr());
      const py::tuple parts = is_ragged ? py::tuple(py::reinterpret_borrow<py::object>(column))
                                        : py::tuple(py::make_tuple(column));
      if (is_ragged && parts.size() != 2 && parts.size() != 3) return py::none();
      const Shape given = shape_of(parts[0], false, device);
      const Shape bags = is_ragged ? shape_of(parts[1], false, device) : given;
      const py::object weight = parts.size() == 3 ? py::object(parts[2]) : py::none();
      if (!given.dims || !bags.dims || (is_ragged && given.dims + bags.dims != 2)) return py::none();
      if (samples >= 0 && bags.rows != samples) return py::none();
      if (!weight.is_none()) {
        const Shape each = shape_of(weight, true, device);
        if (each.dims != 1 || each.rows != given.rows) return py::none();
        any_weights = true;
      }
      samples = bags.rows;
      keys.append(given.dims == 1 ? py::object(parts[0]) : parts[0].attr(flatten_)());
      counts.append(given.rows * given.width);
      widths.append(is_ragged ? py::object(py::none()) : py::int_(given.width));
      if (is_ragged) lengths.append(parts[1]);
      weights.append(weight);
    }
    const py::object weighted = any_weights ? py::object(weights) : py::none();
    return py::make_tuple(samples, keys, counts, py::tuple(widths), lengths, weighted);
  }

 private:
  struct Shape {
    size_t dims = 0;  // 0 for anything that must first be converted, or refused.
    py::ssize_t rows = 0, width = 1;
  };

  // The first tensor sets `device`, and the others must be there too.
  Shape shape_of(py::handle value, bool is_float, py::object& device) const {
    if (!py::isinstance(value, tensor_) || !strided_.is(value.attr(layout_))) return {};
    const py::object dtype = value.attr(dtype_), place = value.attr(device_);
    if (is_float ? !dtype.is(float32_) : !dtype.is(int64_) && !dtype.is(int32_)) return {};
    if (device.is_none()) device = place;
    const py::tuple shape = value.attr(shape_);
    if (!device.equal(place) || shape.size() < 1 || shape.size() > 2) return {};
    const py::ssize_t width = shape.size() == 2 ? shape[1].cast<py::ssize_t>() : 1;
    return {shape.size(), shape[0].cast<py::ssize_t>(), width};
  }

  static py::str name(const char* text) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
  }

  py::object tensor_, strided_, int64_, int32_, float32_;
  py::str layout_ = name("layout"), dtype_ = name("dtype"), device_ = name("device");
  py::str shape_ = name("shape"), flatten_ = name("flatten");
};

}  // namespace heterps::cpu
