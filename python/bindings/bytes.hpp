#pragma once
#include <pybind11/pybind11.h>

#include <string_view>

namespace viceroy::bindings {
/// The bytes of a contiguous Python buffer, held for as long as this lives.
class Bytes {
 public:
  explicit Bytes(pybind11::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_ANY_CONTIGUOUS) != 0)
      throw pybind11::error_already_set();
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&buffer_); }

  std::string_view view() const {
    return {static_cast<const char*>(buffer_.buf), static_cast<std::size_t>(buffer_.len)};
  }

 private:
  Py_buffer buffer_{};
};
}  // namespace viceroy::bindings
