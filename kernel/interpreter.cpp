#include "interpreter.hpp"

#include <utility>
#include <xeus/xhelper.hpp>

namespace viceroy::kernel {
std::string to_text(const nl::json& value) {
  return value.dump(-1, ' ', false, nl::json::error_handler_t::replace);
}

Interpreter::Interpreter(py::object make_kernel)
    : xpyt::interpreter(/*redirect_output_enabled=*/false, /*redirect_display_enabled=*/false),
      make_kernel_(std::move(make_kernel)) {}

Interpreter::~Interpreter() = default;

void Interpreter::configure_impl() {
  kernel_ = make_kernel_(channels_);
  m_ipython_shell = kernel_.attr("shell");
}

nl::json Interpreter::handle(const xeus::xmessage& request, const ParentPtr& parent) {
  const std::string message = to_text({{"header", request.header()},
                                       {"parent_header", request.parent_header()},
                                       {"metadata", request.metadata()},
                                       {"content", request.content()}});
  const py::gil_scoped_acquire gil;
  py::list buffers;
  for (const auto& buffer : request.buffers())
    buffers.append(py::memoryview(py::bytes(buffer.data(), buffer.size())));
  try {
    return nl::json::parse(kernel_.attr("handle")(parent, message, buffers).cast<std::string>());
  } catch (py::error_already_set& error) {
    // Only a signal handler of the user's can raise past Python's own guard.
    const auto name = error.type().attr("__name__").cast<std::string>();
    return xeus::create_error_reply(name, error.what());
  }
}

void Interpreter::idle(int requests, int controller) {
  const py::gil_scoped_acquire gil;
  try {
    kernel_.attr("idle")(requests, controller);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("the kernel's event loop");
  }
}

nl::json Interpreter::debug(const nl::json& request) {
  const py::gil_scoped_acquire gil;
  return nl::json::parse(kernel_.attr("debug")(to_text(request)).cast<std::string>());
}

nl::json Interpreter::is_complete_request_impl(const std::string& code) {
  nl::json reply = xpyt::interpreter::is_complete_request_impl(code);
  if (reply["status"] != "incomplete") reply.erase("indent");
  return reply;
}

nl::json Interpreter::kernel_info_request_impl() {
  nl::json info = xpyt::interpreter::kernel_info_request_impl();
  info["implementation"] = "viceroy";
  info["implementation_version"] = VICEROY_VERSION;
  info["banner"] = "Viceroy " VICEROY_VERSION ", Python " PY_VERSION "\n";
  info["help_links"] = nl::json::array();
  info["language_info"]["pygments_lexer"] = "ipython3";
  info["language_info"]["codemirror_mode"] = {{"name", "ipython"}, {"version", 3}};
  info["language_info"]["nbconvert_exporter"] = "python";
  info["debugger"] = true;
  info["supported_features"] = nl::json::array({"debugger"});
  return info;
}

nl::json Interpreter::interrupt_request_impl() {
  channels_->server->interrupt();
  return xeus::create_interrupt_reply();
}
}  // namespace viceroy::kernel
