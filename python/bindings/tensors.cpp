#include "tensors.hpp"

#include <unordered_map>

namespace py = pybind11;

namespace viceroy::bindings {
namespace {
/// What a plain tensor has. The references are never given back.
struct Plain {
  py::handle tensor, parameter, layout;
};

const Plain& plain() {
  static Plain known;  // A guarded static could deadlock with the GIL.
  if (!known.layout) {
    const py::object torch = py::module_::import("torch");
    known = {.tensor = get(torch, "Tensor"_id).release(),
             .parameter = get(get(torch, "nn"_id), "Parameter"_id).release(),
             .layout = get(torch, "strided"_id).release()};
  }
  return known;
}
}  // namespace

Numbers numbers_in(py::handle sequence) {
  Numbers numbers;
  // torch.Size is a subclass of tuple, which `PySequence_Fast` would copy.
  const py::object items = PyTuple_Check(sequence.ptr())
                               ? py::reinterpret_borrow<py::object>(sequence)
                               : checked(PySequence_Fast(sequence.ptr(), "not a sequence"));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i)
    numbers.push_back(integer(PySequence_Fast_GET_ITEM(items.ptr(), i)));
  return numbers;
}

std::string shape_text(const Numbers& shape) {
  std::string text = "[";
  for (const std::int64_t size : shape)
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(size));
  return text += ']';
}

const Dtype& dtype_of(py::handle tensor) {
  static auto* const dtypes = new std::unordered_map<PyObject*, Dtype>;
  const py::object dtype = get(tensor, "dtype"_id);  // torch never frees one.
  if (const auto found = dtypes->find(dtype.ptr()); found != dtypes->end()) return found->second;
  Dtype known{std::string(py::str(dtype)).substr(std::string_view("torch.").size()), {}};
  using enum ledger::Format;
  for (const auto& [name, format] : {std::pair("float16", float16),
                                     {"bfloat16", bfloat16},
                                     {"float32", float32},
                                     {"float64", float64}})
    if (known.name == name) known.format = format;
  return dtypes->emplace(dtype.ptr(), std::move(known)).first->second;
}

bool has_plain_type(py::handle tensor) {
  const py::handle type = py::type::handle_of(tensor);
  return type.is(plain().tensor) || type.is(plain().parameter);
}

std::optional<std::string_view> bytes_of(py::handle tensor) {
  if (!is_true(get(tensor, "is_cpu"_id)) || !get(tensor, "layout"_id).is(plain().layout) ||
      !is_true(call_method(tensor, "is_contiguous"_id)) ||
      is_true(call_method(tensor, "is_neg"_id)) ||
      (!dtype_of(tensor).format && is_true(call_method(tensor, "is_conj"_id))))
    return std::nullopt;
  const void* data = PyLong_AsVoidPtr(call_method(tensor, "data_ptr"_id).ptr());
  if (data == nullptr) return std::nullopt;
  return std::string_view(static_cast<const char*>(data),
                          static_cast<std::size_t>(integer(get(tensor, "nbytes"_id))));
}
}  // namespace viceroy::bindings
