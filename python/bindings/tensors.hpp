#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ledger/finite.hpp"
#include "objects.hpp"

// What the code that runs for each collective asks of a tensor. The GIL must be held.
namespace viceroy::bindings {
using Numbers = std::vector<std::int64_t>;

struct Dtype {
  std::string name;  // Such as "float32".
  std::optional<ledger::Format> format;
};

Numbers numbers_in(pybind11::handle sequence);
/// Such as "[4, 8]".
std::string shape_text(const Numbers& shape);
const Dtype& dtype_of(pybind11::handle tensor);

inline std::int64_t elements_of(pybind11::handle tensor) {
  return integer(call_method(tensor, "numel"_id));
}

/// Whether it is a `Tensor` or a `Parameter`, and no subclass.
bool has_plain_type(pybind11::handle tensor);
/// Its elements in row-major order, if they lie so in host memory.
std::optional<std::string_view> bytes_of(pybind11::handle tensor);
}  // namespace viceroy::bindings
