#include <fcntl.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <deque>

#include "submodule.hpp"
#include "trace/confine.hpp"
#include "trace/file.hpp"
#include "trace/log.hpp"

namespace py = pybind11;
namespace fs = std::filesystem;
using namespace viceroy;

namespace {
/// The bytes of a contiguous Python buffer, held for as long as this lives.
class Bytes {
 public:
  explicit Bytes(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_ANY_CONTIGUOUS) != 0)
      throw py::error_already_set();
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

/// The GIL is held throughout, which is what lets several threads share a log.
template <void (trace::Log::*Append)(std::uint8_t, trace::Fields)>
void append(trace::Log& log, std::uint8_t kind, const py::args& fields) {
  std::deque<Bytes> held;
  std::vector<std::string_view> views;
  views.reserve(fields.size());
  for (const py::handle field : fields) views.push_back(held.emplace_back(field).view());
  (log.*Append)(kind, views);
}

/// A reader with the file that it reads.
class OpenTrace {
 public:
  OpenTrace(const fs::path& path, std::uint64_t largest_record)
      : mapping_(map(path)), reader_({mapping_.data(), mapping_.size()}, largest_record) {}

  py::tuple next() {
    const std::optional<trace::Record> record = reader_.next();
    if (!record) throw py::stop_iteration();
    py::list fields;
    for (const std::string_view field : trace::split_fields(record->body))
      fields.append(py::bytes(field));
    return py::make_tuple(record->kind, fields);
  }

 private:
  static os::Mapping map(const fs::path& path) {
    const os::Fd file = os::Fd::open(path, O_RDONLY | O_NONBLOCK);
    if (!fs::is_regular_file(path)) throw trace::Unusable("it is not a regular file");
    const std::size_t size = fs::file_size(path);
    return size == 0 ? os::Mapping() : os::Mapping(file, size, os::Mapping::Access::read);
  }

  os::Mapping mapping_;
  trace::Reader reader_;
};

void bind(py::module_& module) {
  py::register_local_exception<trace::Unusable>(module, "Unusable");
  py::register_local_exception<trace::OverLimit>(module, "OverLimit");
  py::class_<trace::Log>(module, "Log")
      .def(py::init([](const fs::path& directory, std::optional<std::uint64_t> budget,
                       std::optional<std::uint64_t> host_quota, const fs::path& host_directory) {
        return trace::Log(directory, {budget.value_or(trace::Limits::none),
                                      host_quota.value_or(trace::Limits::none), host_directory});
      }))
      .def("append", append<&trace::Log::append>)
      .def("append_to_preamble", append<&trace::Log::append_to_preamble>)
      .def("begin_part", &trace::Log::begin_part)
      .def("drop_part", &trace::Log::drop_part)
      .def("part", [](const trace::Log& self) { return self.position().part; })
      .def("offset", [](const trace::Log& self) { return self.position().offset; })
      .def("reserved", &trace::Log::reserved);
  py::class_<OpenTrace>(module, "Reader")
      .def(py::init<const fs::path&, std::uint64_t>())
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", &OpenTrace::next);
  module.def(
      "hash",
      [](py::handle data, std::uint64_t seed) { return trace::hash(Bytes(data).view(), seed); },
      py::arg("data"), py::arg("seed") = 0);
  module.def("memory_at", [](std::uintptr_t address, py::ssize_t size) {
    return py::memoryview::from_memory(reinterpret_cast<void*>(address), size);
  });
  module.def("confine_thread",
             [](const std::vector<fs::path>& writable) { return trace::confine_thread(writable); });
}

const bool registered = bindings::submodule("trace", bind);
}  // namespace
