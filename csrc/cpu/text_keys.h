// Hashes texts where Python, NumPy and Arrow keep them. heterps/backend/_cpu.pyi describes it.
#pragma once

#include <pybind11/pybind11.h>

#include "../common/fnv1a.h"

namespace heterps::cpu {

namespace py = pybind11;

inline u64 hash_bytes(const u8* bytes, i64 size) {
  u64 hash = kFnvOffsetBasis;
  for (i64 i = 0; i < size; ++i) hash = fnv1a(hash, bytes[i]);
  return hash;
}

// Hashes the UTF-8 of code points, or returns false if they have none. Python's own encoder would
// leave a copy in each string.
template <class Unit>
bool hash_code_points(const Unit* points, i64 size, u64& key) {
  u64 hash = kFnvOffsetBasis;
  for (i64 i = 0; i < size; ++i) {
    const u32 point = points[i];
    if (point < 0x80) {
      hash = fnv1a(hash, point);
      continue;
    }
    if ((point >= 0xD800 && point < 0xE000) || point > 0x10FFFF) return false;
    if (point < 0x800) {
      hash = fnv1a(hash, 0xC0 | point >> 6);
    } else {
      if (point < 0x10000) {
        hash = fnv1a(hash, 0xE0 | point >> 12);
      } else {
        hash = fnv1a(fnv1a(hash, 0xF0 | point >> 18), 0x80 | (point >> 12 & 0x3F));
      }
      hash = fnv1a(hash, 0x80 | (point >> 6 & 0x3F));
    }
    hash = fnv1a(hash, 0x80 | (point & 0x3F));
  }
  key = hash;
  return true;
}

inline bool hash_object(PyObject* text, u64& key) {
  if (text && PyUnicode_Check(text)) {
    if (PyUnicode_READY(text) < 0) throw py::error_already_set();
    const void* data = PyUnicode_DATA(text);
    const i64 size = PyUnicode_GET_LENGTH(text);
    switch (PyUnicode_KIND(text)) {
      case PyUnicode_1BYTE_KIND: return hash_code_points((const Py_UCS1*)data, size, key);
      case PyUnicode_2BYTE_KIND: return hash_code_points((const Py_UCS2*)data, size, key);
      default: return hash_code_points((const Py_UCS4*)data, size, key);
    }
  }
  if (!text || !PyBytes_Check(text)) return false;
  key = hash_bytes((const u8*)PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text));
  return true;
}

// The caller keeps the interpreter's lock, so no object goes away.
inline i64 hash_objects(u64 address, i64 count, u64 keys) {
  constexpr i64 kAhead = 16;
  const auto texts = (PyObject* const*)address;
  for (i64 i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      __builtin_prefetch(texts[i + kAhead]);
      __builtin_prefetch((const char*)texts[i + kAhead] + sizeof(PyASCIIObject) + 8);
    }
    if (!hash_object(texts[i], ((u64*)keys)[i])) return i;
  }
  return -1;
}

inline i64 hash_list(const py::list& texts, i64 count, u64 keys) {
  if ((i64)texts.size() != count) throw py::value_error("texts has changed during the call");
  return hash_objects((u64)PySequence_Fast_ITEMS(texts.ptr()), count, keys);
}

// NumPy pads each text with zeros to `width` units, and takes no trailing zero for a part of it.
template <class Unit>
i64 hash_padded(u64 address, i64 count, i64 width, u64 keys) {
  constexpr i64 kUnitsInWord = 8 / sizeof(Unit);
  const py::gil_scoped_release unlocked;
  for (i64 i = 0; i < count; ++i) {
    const Unit* text = (const Unit*)address + i * width;
    i64 size = width;
    for (u64 word; size >= kUnitsInWord; size -= kUnitsInWord) {
      memcpy(&word, text + size - kUnitsInWord, 8);
      if (word) break;
    }
    while (size && !text[size - 1]) --size;
    if constexpr (sizeof(Unit) == 1) {
      ((u64*)keys)[i] = hash_bytes(text, size);
    } else if (!hash_code_points(text, size, ((u64*)keys)[i])) {
      return i;
    }
  }
  return -1;
}

inline void hash_spans(u64 bytes, u64 offsets, i64 count, u64 keys) {
  const py::gil_scoped_release unlocked;
  const i64* starts = (const i64*)offsets;
  for (i64 i = 0; i < count; ++i) {
    ((u64*)keys)[i] = hash_bytes((const u8*)bytes + starts[i], starts[i + 1] - starts[i]);
  }
}

inline void bind_text_keys(py::module_& module) {
  module.def("hash_list", &hash_list);
  module.def("hash_objects", &hash_objects);
  module.def("hash_padded_bytes", &hash_padded<u8>);
  module.def("hash_padded_code_points", &hash_padded<u32>);
  module.def("hash_spans", &hash_spans);
}

}  // namespace heterps::cpu
