#pragma once
#include <pybind11/pybind11.h>

namespace viceroy::bindings {
using Binder = void (*)(pybind11::module_&);

/// Has `bind` fill `viceroy._native.<name>` at import, in no particular order among submodules:
///
///     const bool registered = viceroy::bindings::submodule("shape", bind);
bool submodule(const char* name, Binder bind) noexcept;
}  // namespace viceroy::bindings
