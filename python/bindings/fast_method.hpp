#pragma once
#include <cxxabi.h>
#include <pybind11/pybind11.h>

#include <string_view>
#include <type_traits>
#include <utility>

#include "objects.hpp"

// Methods that run for each message. pybind11's dispatcher, which allows for overloads, keywords
// and defaults, and looks each class up by its name, costs more than most of them do.
namespace viceroy::bindings {
template <typename Parameter>
decltype(auto) from_python(pybind11::handle object) {
  using Value = std::remove_cvref_t<Parameter>;
  using Generic = pybind11::detail::type_caster_generic;
  if constexpr (std::is_same_v<Value, std::string_view>) {
    return text_of(object);
  } else if constexpr (std::is_base_of_v<Generic, pybind11::detail::make_caster<Value>>) {
    static const auto* const bound = pybind11::detail::get_type_info(typeid(Value), true);
    Generic caster(bound);
    if (!caster.load(object, false) || caster.value == nullptr)
      throw pybind11::type_error(std::string("expected a ") + bound->type->tp_name);
    return *static_cast<Value*>(caster.value);
  } else {
    return object.cast<Value>();
  }
}

template <typename Result, typename Self, typename... Parameters>
pybind11::object invoke(Result (*function)(Self&, Parameters...), PyObject* self,
                        PyObject* const* arguments, Py_ssize_t count) {
  if (count != sizeof...(Parameters)) throw pybind11::type_error("wrong number of arguments");
  const auto run = [&]<std::size_t... nth>(std::index_sequence<nth...>) {
    return function(from_python<Self>(self), from_python<Parameters>(arguments[nth])...);
  };
  constexpr std::index_sequence_for<Parameters...> all;
  if constexpr (std::is_void_v<Result>)
    return run(all), pybind11::none();
  else if constexpr (std::is_base_of_v<pybind11::object, Result>)
    return run(all);
  else
    return pybind11::cast(run(all));
}

template <auto function>
PyObject* call_fast(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return invoke(+function, self, arguments, count).release().ptr();
  } catch (pybind11::error_already_set& error) {
    error.restore();
  } catch (const abi::__forced_unwind&) {  // Python is ending this thread.
    throw;
  } catch (...) {
    pybind11::detail::try_translate_exceptions();
  }
  return nullptr;
}

/// Makes `function(self, ...)` a method of the bound class, which takes arguments by position only.
template <auto function>
void def_fast(pybind11::handle bound_class, const char* name) {
  static PyMethodDef definition{
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_fast<function>)),
      METH_FASTCALL, nullptr};
  bound_class.attr(name) =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(bound_class.ptr()), &definition));
}
}  // namespace viceroy::bindings
