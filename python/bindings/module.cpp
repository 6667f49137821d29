#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "submodule.hpp"

namespace py = pybind11;

namespace viceroy::bindings {
namespace {
std::vector<std::pair<const char*, Binder>>& binders() {
  static std::vector<std::pair<const char*, Binder>> all;
  return all;
}

void translate_system_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const std::system_error& error) {
    py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
  }
}
}  // namespace

bool submodule(const char* name, Binder bind) noexcept {
  binders().emplace_back(name, bind);
  return true;
}
}  // namespace viceroy::bindings

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(viceroy::bindings::translate_system_error);
  for (const auto& [name, bind] : viceroy::bindings::binders()) {
    py::module_ child = module.def_submodule(name);
    bind(child);
  }
}
