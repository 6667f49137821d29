#include "gil.hpp"
#include "stacks/json.hpp"
#include "submodule.hpp"

namespace py = pybind11;

namespace {
void bind(py::module_& module) {
  module.def("combine", &viceroy::stacks::combine, py::call_guard<viceroy::bindings::WithoutGil>());
}

const bool registered = viceroy::bindings::submodule("stacks", bind);
}  // namespace
