// What a step's checkpoint does for every module and every weight of a model.
#include <bit>
#include <cstring>
#include <span>

#include "bytes.hpp"
#include "objects.hpp"
#include "submodule.hpp"
#include "trace/summary.hpp"

namespace py = pybind11;
using namespace viceroy::bindings;

namespace {
/// A number or a text by its value, a container by its length, and the rest by its identity.
std::uint64_t word_of(PyObject* value) {
  if (value == nullptr) return 0;
  if (PyFloat_CheckExact(value)) return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(value));
  if (PyLong_CheckExact(value)) return PyLong_AsUnsignedLongLongMask(value);
  if (PyUnicode_CheckExact(value)) return static_cast<std::uint64_t>(PyObject_Hash(value));
  const PyTypeObject* type = Py_TYPE(value);
  if (type == &PyList_Type || type == &PyTuple_Type || type == &PyDict_Type ||
      type == &PySet_Type || type == &PyODict_Type ||
      std::string_view(type->tp_name) == "collections.deque")
    return static_cast<std::uint64_t>(PyObject_Length(value));
  return reinterpret_cast<std::uintptr_t>(value);
}

/// A hash of a module's attributes of these names, and of which weights and modules it has. `parts`
/// names its weights, its buffers and its children. The weights are added to `weights`.
std::uint64_t fingerprint(py::handle module, const py::tuple& names, const py::tuple& parts,
                          py::list& weights) {
  const py::dict held = get(module, "__dict__"_id);
  std::uint64_t hash = mix(held.size(), py::len(held[parts[1]]));
  for (const py::handle name : names) hash = mix(hash, word_of(find(held, name).ptr()));
  for (const int part : {0, 2})
    for (const py::handle item : py::list(checked(PyMapping_Values(held[parts[part]].ptr())))) {
      hash = mix(hash, reinterpret_cast<std::uintptr_t>(item.ptr()));
      if (part == 0 && !item.is_none()) weights.append(item);
    }
  return hash;
}

/// Each entry is a weak reference to a module, and the names and the result of its `fingerprint`.
/// Returns a byte for each, which is 1 if it still has that result, and the weights of those.
py::tuple unchanged(const py::list& entries, const py::tuple& parts) {
  std::string same;
  py::list weights;
  for (const py::handle each : entries) {
    const auto entry = py::reinterpret_borrow<py::tuple>(each);
    const py::object module = call(entry[0]);
    const auto before = static_cast<Py_ssize_t>(weights.size());
    const bool is_same = !module.is_none() && fingerprint(module, entry[1], parts, weights) ==
                                                  PyLong_AsUnsignedLongLong(entry[2].ptr());
    if (!is_same) PyList_SetSlice(weights.ptr(), before, PY_SSIZE_T_MAX, nullptr);
    same += is_same ? '\1' : '\0';
  }
  return py::make_tuple(py::bytes(same), weights);
}

/// `spans` is an array of addresses and sizes, in turn.
template <typename Visit>
void for_each_span(py::handle spans, Visit visit) {
  struct Span {
    const char* data;
    std::size_t size;
  };
  const Bytes held(spans);
  for (const auto [data, size] : std::span(reinterpret_cast<const Span*>(held.view().data()),
                                           held.view().size() / sizeof(Span)))
    visit(std::string_view(data, size));
}

py::bytes samples(py::handle spans) {
  std::vector<std::uint64_t> all;
  for_each_span(spans, [&](std::string_view bytes) {
    all.push_back(bytes.empty() ? 0 : viceroy::trace::hash_sample(bytes));
  });
  return {reinterpret_cast<const char*>(all.data()), std::span(all).size_bytes()};
}

py::bytes joined(py::handle spans) {
  std::string all;
  for_each_span(spans, [&](std::string_view bytes) { all += bytes; });
  return all;
}

void bind(py::module_& module) {
  module.def("fingerprint", [](py::handle of, const py::tuple& names, const py::tuple& parts) {
    py::list weights;
    return fingerprint(of, names, parts, weights);
  });
  module.def("unchanged", unchanged);
  module.def("samples", samples);
  module.def("joined", joined);
}

const bool registered = submodule("step", bind);
}  // namespace
