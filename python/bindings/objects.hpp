#pragma once
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>

// Cheap access to Python objects, for code that runs for each collective. The GIL must be held.
namespace viceroy::bindings {
template <std::size_t size>
struct Literal {
  constexpr Literal(const char (&given)[size]) { std::copy_n(given, size, text.begin()); }
  std::array<char, size> text{};
};

/// An interned string, so that `object.attr("name"_id)` makes none and hashes none.
template <Literal name>
pybind11::handle operator""_id() {
  static PyObject* const interned = PyUnicode_InternFromString(name.text.data());
  return interned;
}

inline pybind11::object checked(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline pybind11::object get(pybind11::handle object, pybind11::handle name) {
  return checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}

template <typename... Objects>
pybind11::object call(pybind11::handle function, const Objects&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> all{arguments.ptr()...};
  return checked(PyObject_Vectorcall(function.ptr(), all.data(), all.size(), nullptr));
}

template <typename... Objects>
pybind11::object call_method(pybind11::handle object, pybind11::handle name,
                             const Objects&... arguments) {
  const std::array all{object.ptr(), arguments.ptr()...};
  return checked(PyObject_VectorcallMethod(name.ptr(), all.data(), all.size(), nullptr));
}

inline bool is_true(pybind11::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw pybind11::error_already_set();
  return truth != 0;
}

inline long long integer(pybind11::handle value) {
  const long long number = PyLong_AsLongLong(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) throw pybind11::error_already_set();
  return number;
}

/// Valid while the string lives.
inline std::string_view text_of(pybind11::handle text) {
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes == nullptr) throw pybind11::error_already_set();
  return {bytes, static_cast<std::size_t>(size)};
}

/// A null handle if the dict lacks the key.
inline pybind11::handle find(pybind11::handle dict, pybind11::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw pybind11::error_already_set();
  return value;
}

inline std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9E37'79B9'7F4A'7C15;
  return hash ^ (hash >> 32);
}

/// A null object for the outermost frame.
inline pybind11::object caller_of(pybind11::handle frame) {
  PyFrameObject* caller = PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  return pybind11::reinterpret_steal<pybind11::object>(reinterpret_cast<PyObject*>(caller));
}

inline pybind11::object code_of(pybind11::handle frame) {
  PyCodeObject* code = PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  return pybind11::reinterpret_steal<pybind11::object>(reinterpret_cast<PyObject*>(code));
}

/// A variable of a function's frame, or None. Python 3.12's `f_locals` would copy them all, and the
/// copy keeps tensors alive that the function has dropped.
inline pybind11::object variable_of(pybind11::handle frame, pybind11::handle name) {
  if (PyObject* value = PyFrame_GetVar(reinterpret_cast<PyFrameObject*>(frame.ptr()), name.ptr()))
    return checked(value);
  PyErr_Clear();
  return pybind11::none();
}
}  // namespace viceroy::bindings
