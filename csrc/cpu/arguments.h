// Fills a kernel's structure from Python values, field by field and by name.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "../common/base.h"

namespace heterps::cpu {

namespace py = pybind11;

// A word that each run of a program sets to one of its parameters, plus an offset.
struct Patch {
  size_t at;
  i64 parameter, offset;
};

// None is 0, and a tensor is its address.
inline i64 word_of(py::handle value) {
  if (PyLong_Check(value.ptr())) return (i64)PyLong_AsUnsignedLongLongMask(value.ptr());
  if (value.is_none()) return 0;
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  const auto address = py::reinterpret_steal<py::object>(
      PyObject_CallMethodNoArgs(value.ptr(), data_ptr));
  if (!address) throw py::error_already_set();
  return address.cast<i64>();
}

// heterps/backend/structs.py makes one of these for each structure that it reads from a header.
struct Layout {
  struct Field {
    py::str name;
    size_t offset, item_bytes;
    size_t count;                    // Of an array's items, or 0.
    bool is_float;
    std::shared_ptr<Layout> nested;  // Absent for a number or a pointer.
  };

  std::string name;
  size_t bytes;
  std::vector<Field> fields;

  // `value` is a dict with exactly these fields, an object with at least these attributes, or None.
  // The bytes at `base` start as zeros. Given `patches`, it takes symbols too.
  void fill(char* base, size_t at, py::handle value, std::vector<Patch>* patches) const {
    if (value.is_none()) return;
    const bool is_dict = PyDict_Check(value.ptr());
    for (const Field& field : fields) {
      const py::object given = is_dict ? entry(value, field) : py::object(value.attr(field.name));
      if (field.count) {
        fill_array(field, base, at + field.offset, given, patches);
      } else {
        fill_item(field, base, at + field.offset, given, patches);
      }
    }
    if (is_dict && py::len(value) != fields.size()) {
      throw py::type_error(name + " lacks one of the fields " +
                           py::str(py::list(value.attr("keys")())).cast<std::string>());
    }
  }

 private:
  py::object entry(py::handle dict, const Field& field) const {
    PyObject* const found = PyDict_GetItem(dict.ptr(), field.name.ptr());
    if (!found) throw py::type_error(name + " needs its field " + field.name.cast<std::string>());
    return py::reinterpret_borrow<py::object>(found);
  }

  // From a sequence or from bytes. Either may be shorter than the array.
  void fill_array(const Field& field, char* base, size_t at, py::handle given,
                  std::vector<Patch>* patches) const {
    const bool is_bytes = PyBytes_Check(given.ptr());
    if (py::len(given) > field.count * (is_bytes ? field.item_bytes : 1)) {
      throw py::value_error(name + " has too many " + field.name.cast<std::string>());
    }
    if (is_bytes) return (void)memcpy(base + at, PyBytes_AS_STRING(given.ptr()), py::len(given));
    for (const py::handle item : given) {
      fill_item(field, base, at, item, patches);
      at += field.item_bytes;
    }
  }

  // A float in a field of another type goes by the bits of its float32.
  static void fill_item(const Field& field, char* base, size_t at, py::handle given,
                        std::vector<Patch>* patches) {
    if (field.nested) return field.nested->fill(base, at, given, patches);
    if (patches && py::hasattr(given, "parameter")) {
      if (field.item_bytes != sizeof(i64)) throw py::type_error("a run fills in whole words only");
      const auto number = [&](const char* name) { return given.attr(name).cast<i64>(); };
      return patches->push_back({at, number("parameter"), number("offset")});
    }
    const bool is_float = field.is_float || PyFloat_Check(given.ptr());
    const i64 word = is_float ? bits_of((float)given.cast<double>()) : word_of(given);
    memcpy(base + at, &word, field.item_bytes);  // Every supported CPU is little-endian.
  }
};

}  // namespace heterps::cpu
