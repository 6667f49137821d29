#pragma once
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <xeus/xdebugger.hpp>

namespace viceroy::kernel {
/// The file name of a cell's code, which front ends work out for themselves from its text. No such
/// file exists, and the name is the same in every kernel and on every rank.
std::string cell_path(const std::string& code);

/// The Jupyter debug protocol: DAP in Jupyter messages, and the state that a front end asks for
/// when it connects. Requests come on the control thread, so they are answered during a cell.
class Debugger final : public xeus::xdebugger {
 public:
  /// Returns the response to a DAP request, or throws the reason that there is none.
  using Backend = std::function<nl::json(const nl::json& request)>;
  using Publish = std::function<void(const nl::json& event)>;

  Debugger(Backend backend, Publish publish);

  /// Passes one of the back end's events on. From any thread.
  void event(const nl::json& event);

 private:
  nl::json process_request_impl(const nl::json& header, const nl::json& request) override;
  nl::json answer(const nl::json& request);
  nl::json info();
  /// Notes what a request that is about to be sent, or has succeeded, changes in `info`.
  void before(const std::string& command);
  void after(const std::string& command, const nl::json& arguments);

  const Backend backend_;
  const Publish publish_;

  // The control thread's.
  bool started_ = false;
  std::map<std::string, nl::json> breakpoints_;  // By path.

  std::mutex mutex_;
  std::set<std::int64_t> stopped_;
};
}  // namespace viceroy::kernel
