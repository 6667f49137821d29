#include <pybind11/stl/filesystem.h>

#include "diagnose/diagnose.hpp"
#include "fast_method.hpp"
#include "gil.hpp"
#include "ledger/crash.hpp"
#include "ledger/finite.hpp"
#include "ledger/ring.hpp"
#include "submodule.hpp"
#include "usage/nvml.hpp"

namespace py = pybind11;
namespace ledger = viceroy::ledger;
using ledger::Entry;
using ledger::Ring;
using ledger::State;
using viceroy::bindings::WithoutGil;
using viceroy::usage::GpuFaults;

namespace {
// States and formats pass as plain numbers: converting an enum costs more than these calls do.
Ring::Id add(Ring& ring, std::string_view name, std::uint8_t state, std::uint32_t site,
             std::string_view detail, std::uint32_t subject, std::uint64_t sequence,
             std::int32_t peer, std::uint32_t step, std::uint32_t stack,
             std::string_view thread_name) {
  return ring.add({.sequence = sequence,
                   .subject = subject,
                   .site = site,
                   .step = step,
                   .peer = peer,
                   .state = State{state},
                   .name = decltype(Entry::name)(name),
                   .detail = decltype(Entry::detail)(detail),
                   .stack = stack,
                   .thread_name = decltype(Entry::thread_name)(thread_name)});
}

/// A named tuple for the arrays that JSON has. An older history's lack the last fields.
py::object entry_class() {
  py::list names, defaults;
  const Entry blank;
  ledger::for_each_field(blank, [&](const char* name, const auto& field) {
    names.append(name);
    if constexpr (requires { field.view(); })
      defaults.append("");
    else if constexpr (requires { field.size(); })
      defaults.append(py::tuple());
    else
      defaults.append(0);
  });
  const py::object make = py::module_::import("collections").attr("namedtuple");
  return make("Entry", names, py::arg("defaults") = defaults,
              py::arg("module") = "viceroy._native.ledger");
}

Ring::Id begin(Ring& ring, std::string_view name) {
  return ring.add({.state = State::waiting, .name = decltype(Entry::name)(name)});
}

void set_state(Ring& ring, Ring::Id id, std::uint8_t state) { ring.set_state(id, State{state}); }

void bind(py::module_& module) {
  using namespace py::literals;
  module.attr("Entry") = entry_class();
  py::class_<Ring> ring(module, "Ring");
  viceroy::bindings::def_fast<begin>(ring, "begin");
  viceroy::bindings::def_fast<set_state>(ring, "set_state");
  ring.def(py::init<const std::filesystem::path&, std::uint32_t, std::uint32_t>(), "path"_a,
           "capacity"_a, "sizes"_a = 0)
      .def("add", add, "name"_a, "state"_a, "site"_a = 0, "detail"_a = "", "subject"_a = 0,
           "sequence"_a = 0, "peer"_a = -1, "step"_a = 0, "stack"_a = 0, "thread_name"_a = "")
      .def("restore", &Ring::restore)
      .def("clear", &Ring::clear);
  py::class_<GpuFaults>(module, "GpuFaults")
      .def(py::init([](const std::string& uuid) {
        const WithoutGil released;
        return GpuFaults(uuid);
      }))
      .def("poll", [](const GpuFaults& self) {
        const WithoutGil released;
        const auto [xid, lost] = self.poll();
        return std::pair(xid, lost);
      });
  const auto number = [&](const char* name, auto value) {
    module.attr(name) = static_cast<int>(value);
  };
  number("ISSUED", State::issued);
  number("WAITING", State::waiting);
  number("FINISHED", State::finished);
  number("FAILED", State::failed);
  number("REFUSED", State::refused);
  number("INFINITE", ledger::Finiteness::infinite);
  number("NAN", ledger::Finiteness::nan);
  number("MOST_SCANNED", ledger::kMostScanned);
  module.def("write_frames_on_crash", ledger::write_frames_on_crash);
  module.def("reserve_signal_stack", ledger::reserve_signal_stack);
  module.def("diagnose", viceroy::diagnose::diagnose_json, py::call_guard<WithoutGil>());
}

const bool registered = viceroy::bindings::submodule("ledger", bind);
}  // namespace
