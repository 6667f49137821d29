#pragma once
#include <xeus-python/xinterpreter.hpp>

#include "debugger.hpp"
#include "server.hpp"

namespace viceroy::kernel {
/// What the Python half of the kernel speaks to clients through.
struct Channels {
  Server* server = nullptr;
  Debugger* debugger = nullptr;
};

/// JSON as text, which is how it passes to and from Python.
std::string to_text(const nl::json& value);

/// Joins xeus to the Python half of the kernel, `viceroy.kernel.kernel.Kernel`. xeus-python is
/// built with another pybind11, so the two share plain Python objects and no bound type.
class __attribute__((visibility("hidden"))) Interpreter final : public xpyt::interpreter,
                                                                public Shell {
 public:
  /// `make_kernel(channels)` is called once the sockets are bound. Needs the GIL.
  explicit Interpreter(py::object make_kernel);
  ~Interpreter() override;

  Channels& channels() { return *channels_; }

  nl::json handle(const xeus::xmessage& request, const ParentPtr& parent) override;
  void idle(int requests, int controller) override;
  /// The `Debugger`'s back end.
  nl::json debug(const nl::json& request);

 private:
  void configure_impl() override;
  nl::json is_complete_request_impl(const std::string& code) override;
  nl::json kernel_info_request_impl() override;
  nl::json interrupt_request_impl() override;

  const py::object make_kernel_;
  const std::shared_ptr<Channels> channels_ = std::make_shared<Channels>();
  py::object kernel_;
};
}  // namespace viceroy::kernel
