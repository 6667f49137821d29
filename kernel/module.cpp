#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>
#include <utility>
#include <xeus-zmq/xzmq_context.hpp>
#include <xeus/xkernel.hpp>

#include "interpreter.hpp"

namespace viceroy::kernel {
namespace {
/// Serves until a client asks for a shutdown. Nothing is destroyed afterwards, since the user's
/// threads may print until the process ends.
void serve(const std::string& connection_file, const py::object& make_kernel) {
  const xeus::xconfiguration configuration = xeus::load_configuration(connection_file);
  auto owned = std::make_unique<Interpreter>(make_kernel);
  Interpreter& interpreter = *owned;
  Channels& channels = interpreter.channels();
  const auto make_server = [&](xeus::xcontext& context, const xeus::xconfiguration& config, auto) {
    auto server = std::make_unique<Server>(context, config, interpreter);
    channels.server = server.get();
    return server;
  };
  const auto make_debugger = [&](auto&&...) {
    auto debugger = std::make_unique<Debugger>(
        [&](const nl::json& request) { return interpreter.debug(request); },
        [&](const nl::json& event) {
          channels.server->emit("debug_event", nl::json::object(), event);
        });
    channels.debugger = debugger.get();
    return debugger;
  };
  static auto* const kernel = new xeus::xkernel(
      configuration, xeus::get_user_name(), xeus::make_zmq_context(), std::move(owned), make_server,
      xeus::make_in_memory_history_manager(), nullptr, make_debugger);
  const py::gil_scoped_release released;
  kernel->start();
}

void publish(const Channels& channels, const Parent& parent, const std::string& type,
             const std::string& content, const std::string& metadata, const py::list& buffers) {
  xeus::buffer_sequence copies;
  for (const py::handle buffer : buffers) {
    const auto bytes = buffer.cast<std::string_view>();
    copies.emplace_back(bytes.begin(), bytes.end());
  }
  const py::gil_scoped_release released;
  const Seconds pause = channels.server->outbox().pace();
  channels.server->emit(type, nl::json::parse(parent.header), nl::json::parse(content),
                        nl::json::parse(metadata), std::move(copies));
  std::this_thread::sleep_for(pause);
}

std::optional<std::string> ask(const Channels& channels, const std::string& prompt, bool password) {
  const py::gil_scoped_release released;
  return channels.server->ask(prompt, password, [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
}
}  // namespace
}  // namespace viceroy::kernel

PYBIND11_MODULE(_xeus, module) {
  using namespace viceroy::kernel;
  py::class_<Parent, ParentPtr>(module, "Parent").def(py::init());
  py::class_<Channels, std::shared_ptr<Channels>>(module, "Channels")
      .def("write",
           [](const Channels& channels, const ParentPtr& parent, int descriptor,
              std::string_view text) {
             channels.server->outbox().write(
                 parent, descriptor == STDERR_FILENO ? standard_error : standard_output, text);
           })
      .def("flush", [](const Channels& channels) { channels.server->outbox().flush(); })
      .def("publish", &publish)
      .def("ask", &ask)
      .def("debug_event", [](const Channels& channels, const std::string& event) {
        channels.debugger->event(nl::json::parse(event));
      });
  module.def("serve", &serve);
  module.def("cell_path", &cell_path);
}
