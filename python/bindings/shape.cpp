#include <pybind11/operators.h>
#include <pybind11/stl.h>

#include "shape/rank_set.hpp"
#include "shape/slice.hpp"
#include "submodule.hpp"

namespace py = pybind11;
using viceroy::shape::Rank;
using viceroy::shape::RankSet;
using viceroy::shape::Slice;

namespace {
void bind(py::module_& module) {
  using Numbers = std::vector<Rank>;
  py::class_<Slice>(module, "Slice")
      .def(py::init<Rank, Numbers, Numbers>(), py::arg("offset"), py::arg("sizes"),
           py::arg("strides"))
      .def_static("new_row_major", &Slice::dense)
      .def_property_readonly("offset", &Slice::offset)
      .def_property_readonly("sizes", &Slice::sizes)
      .def_property_readonly("strides", &Slice::strides)
      .def_property_readonly("ndim", [](const Slice& self) { return self.sizes().size(); })
      .def("__len__", &Slice::count)
      .def("__getitem__", &Slice::at)
      .def("index_of", &Slice::index_of)
      .def("ranks", &Slice::ranks)
      .def("pick", &Slice::pick)
      .def("narrow", &Slice::narrow)
      .def("split", &Slice::split)
      .def("flatten", &Slice::flatten)
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression): pybind11's notation.
      .def("__hash__",
           [](const Slice& self) { return py::hash(py::make_tuple(self.offset(), self.count())); })
      .def("__reduce__", [](const Slice& self) {
        return py::make_tuple(py::type::of<Slice>(),
                              py::make_tuple(self.offset(), self.sizes(), self.strides()));
      });
  module.def("format_ranks", [](const Numbers& ranks) { return RankSet(ranks).to_string(); });
  module.def("describe_ranks", [](const Numbers& ranks) { return RankSet(ranks).describe(); });
}

const bool registered = viceroy::bindings::submodule("shape", bind);
}  // namespace
