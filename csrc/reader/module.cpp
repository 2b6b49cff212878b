// The Python binding of the click-log reader. Whatever loops over rows releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "binary.h"
#include "encode.h"
#include "profile.h"
#include "records.h"
#include "samples.h"
#include "tokens.h"

namespace py = pybind11;

namespace heterps::reader {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class Work>
auto unlocked(Work work) {
  py::gil_scoped_release released;
  return work();
}

// The array takes the vector's memory.
template <class T, class Vector>
Array<T> adopt(Vector values, std::vector<py::ssize_t> shape = {}) {
  if (shape.empty()) shape = {(py::ssize_t)values.size()};
  auto* kept = new Vector(std::move(values));
  const py::capsule owner(kept, [](void* vector) { delete (Vector*)vector; });
  return Array<T>(shape, (const T*)kept->data(), owner);
}

// Of an array that its owner keeps. Nothing is converted, since a copy would not outlive this call.
template <class T>
T* memory_of(py::handle given) {
  if (given.is_none()) return nullptr;
  if (!py::isinstance<Array<T>>(given)) throw py::type_error("an array has the wrong type");
  return (T*)py::reinterpret_borrow<py::array>(given).data();
}

Text text_of(const Array<u8>& data) { return Text((const char*)data.data(), data.size()); }
char mark_of(const std::string& mark) { return mark.empty() ? 0 : mark[0]; }

Column column_of(py::handle given) {
  Column column;
  if (given.is_none()) return column;
  const auto items = py::reinterpret_borrow<py::array>(given.attr("items"));
  const char kind = items.dtype().kind();
  column.text = (const char*)memory_of<u8>(given.attr("text"));
  column.type = items.ndim() == 2      ? Column::kText
                : kind == 'i'          ? Column::kInt64
                : kind == 'u'          ? Column::kUint64
                : items.itemsize() > 4 ? Column::kFloat64
                                       : Column::kFloat32;
  column.items = (const char*)items.data(), column.stride = items.strides(0);
  column.valid = memory_of<u8>(given.attr("valid"));
  column.first_bit = given.attr("first_bit").cast<i64>();
  column.bounds = memory_of<i32>(given.attr("bounds"));
  column.weights = memory_of<float>(given.attr("weights"));
  column.decimal = mark_of(given.attr("decimal").cast<std::string>());
  column.zero_is_empty = given.attr("zero_is_empty").cast<bool>();
  return column;
}

Samples samples_of(py::handle given) {
  const auto shape = [&](const char* name, int axis) {
    return py::reinterpret_borrow<py::array>(given.attr(name)).shape(axis);
  };
  return {shape("labels", 0),
          shape("lengths", 1),
          shape("numbers", 1),
          memory_of<float>(given.attr("labels")),
          memory_of<float>(given.attr("numbers")),
          memory_of<float>(given.attr("weights")),
          memory_of<i32>(given.attr("lengths")),
          memory_of<i64>(given.attr("starts")),
          memory_of<i64>(given.attr("keys"))};
}

py::tuple arrays_of(OwnedSamples&& samples) {
  auto& [labels, numbers, weights, lengths, starts, keys] = samples;
  return py::make_tuple(adopt<float>(std::move(labels)), adopt<float>(std::move(numbers)),
                        adopt<i32>(std::move(lengths)), adopt<i64>(std::move(starts)),
                        adopt<i64>(std::move(keys)), adopt<float>(std::move(weights)));
}

py::tuple cut(const Array<u8>& data, i64 line, bool is_last, const std::string& delimiter,
              bool keeps_empty, bool has_comments, i64 most_bytes, i64 most_records) {
  const RecordFormat how{mark_of(delimiter), keeps_empty, has_comments, most_bytes, most_records};
  Records out = unlocked([&] { return cut_records(text_of(data), line, is_last, how); });
  const py::ssize_t rows = out.spans.size();
  return py::make_tuple(adopt<i32>(std::move(out.spans), {rows, 2}),
                        adopt<i64>(std::move(out.lines)), out.used, out.next_line, out.first_blank);
}

py::tuple split(const Array<u8>& data, const Array<i32>& records, char delimiter, i64 width,
                const std::string& header) {
  const py::ssize_t rows = records.shape(0);
  Buffer<Span> fields(rows * width);
  Splitter splitter(text_of(data), delimiter, width, header);
  const Span* from = (const Span*)records.data();
  unlocked([&] {
    for (i64 row = 0; row < rows; ++row) splitter.split(from[row], row, &fields[row * width]);
  });
  const Array<u8> text =
      splitter.rewritten.empty() ? data : adopt<u8>(std::move(splitter.rewritten));
  return py::make_tuple(text, adopt<i32>(std::move(fields), {rows, width, 2}));
}

py::tuple tokenize(const Array<u8>& data, const Array<i32>& records, Tokens format,
                   const std::vector<std::string>& names) {
  const py::ssize_t rows = records.shape(0);
  Slots out = unlocked([&] {
    Tokenizer tokenizer(text_of(data), format, names);
    for (i64 row = 0; row < rows; ++row) tokenizer.read(((const Span*)records.data())[row]);
    return tokenizer.finish();
  });
  const py::ssize_t slots = out.names.size(), items = out.spans.size();
  return py::make_tuple(out.names, adopt<i32>(std::move(out.bounds), {slots, rows + 1}),
                        adopt<i32>(std::move(out.spans), {items, 2}),
                        adopt<float>(std::move(out.weights)));
}

py::tuple part(py::handle given, i64 rows, const std::string& separators) {
  const Column column = column_of(given);
  Items out = unlocked([&] { return part_cells(column, rows, separators); });
  const py::ssize_t items = out.spans.size();
  return py::make_tuple(adopt<i32>(std::move(out.spans), {items, 2}),
                        adopt<i32>(std::move(out.bounds)));
}

py::tuple spell(py::handle given, py::ssize_t items) {
  const Column column = column_of(given);
  Texts out = unlocked([&] { return spell_binary(column, items); });
  return py::make_tuple(adopt<i32>(std::move(out.spans), {items, 2}),
                        adopt<u8>(std::move(out.text)));
}

py::list examples_of(py::handle given, i64 start, i64 rows, const std::string& marks, size_t most) {
  const Column column = column_of(given);
  py::list out;
  const auto found = unlocked([&] { return examples(column, start, rows, marks, most); });
  for (const auto& [text, row] : found) out.append(py::make_tuple(py::bytes(text), row));
  return out;
}

using Described =
    std::tuple<Feature::Kind, py::handle, std::string, std::array<bool, 3>, i32, i32>;

py::tuple encode(i64 rows, py::handle labels, std::optional<double> positive_from,
                 const std::vector<i64>& positive_keys, const std::vector<Described>& described,
                 bool weighted) {
  const Label label{column_of(labels), positive_from, positive_keys};
  std::vector<Feature> features;
  for (const auto& [kind, column, separators, refused, item, width] : described) {
    const Refusals refusals{refused[0], refused[1], refused[2]};
    features.push_back({kind, column_of(column), separators, refusals, item, width});
  }
  Encoded out = unlocked([&] { return Encoder(label, features, weighted).run(rows); });
  return py::make_tuple(arrays_of(std::move(out)), out.first_zero, out.first_minus_one);
}

class ChunkedSamples {
 public:
  explicit ChunkedSamples(const py::tuple& parts) : kept_(parts) {
    for (py::handle part : parts) parts_.push_back(samples_of(part));
  }

  py::tuple select(const Array<i64>& positions) const {
    return arrays_of(
        unlocked([&] { return Selection(parts_, positions.data(), positions.size()).copy(); }));
  }

  // `allocate` gets the number of keys, and gives the arrays of a Batch.
  void gather(const Array<i64>& positions, const py::function& allocate) const {
    const Selection selection =
        unlocked([&] { return Selection(parts_, positions.data(), positions.size()); });
    const py::tuple out = allocate(selection.keys);
    const Batch batch{memory_of<float>(out[0]), memory_of<float>(out[1]), memory_of<float>(out[2]),
                      memory_of<i32>(out[3]), memory_of<i64>(out[4])};
    unlocked([&] { selection.copy_to(batch); });
  }

 private:
  py::tuple kept_;
  std::vector<Samples> parts_;
};

}  // namespace
}  // namespace heterps::reader

PYBIND11_MODULE(_reader, module) {
  using namespace heterps::reader;
  static PyObject* const fault_type =
      PyErr_NewException("_reader.Fault", PyExc_ValueError, nullptr);
  module.attr("Fault") = py::handle(fault_type);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Fault& fault) {
      const auto arguments =
          py::make_tuple(fault.name, py::bytes(fault.text), fault.row, fault.column);
      PyErr_SetObject(fault_type, arguments.ptr());
    }
  });

  py::enum_<Tokens>(module, "Tokens")
      .value("LIBSVM", Tokens::kLibsvm)
      .value("LIBFFM", Tokens::kLibffm)
      .value("SLOT_VALUE", Tokens::kSlotValue)
      .value("KEY_SLOT", Tokens::kKeySlot)
      .value("MULTISLOT", Tokens::kMultiSlot);
  py::enum_<Feature::Kind>(module, "Reading")
      .value("IDS", Feature::kIds)
      .value("NUMBER", Feature::kNumber)
      .value("COUNT", Feature::kCount)
      .value("HOUR", Feature::kHour)
      .value("WEEKDAY", Feature::kWeekday);
  py::class_<ChunkedSamples>(module, "ChunkedSamples")
      .def(py::init<const py::tuple&>())
      .def("select", &ChunkedSamples::select)
      .def("gather", &ChunkedSamples::gather);

  module.attr("MOST_SLOTS") = kMostSlots;
  module.def("cut", &cut);
  module.def("split", &split);
  module.def("split_line", &split_line);
  module.def("tokenize", &tokenize);
  module.def("encode", &encode);
  module.def("profile", [](py::handle given, i64 rows, const std::string& marks) {
    const Column column = column_of(given);
    return unlocked([&] { return profile(column, rows, marks); });
  });
  module.def("examples", &examples_of);
  module.def("part", &part);
  module.def("spell_binary", &spell);
  module.def("checksum", [](py::handle given, const Array<i64>& numbers) {
    Samples samples = samples_of(given);
    samples.count = std::min<i64>(samples.count, numbers.size());
    return unlocked([&] { return checksum(samples, numbers.data()); });
  });
}
