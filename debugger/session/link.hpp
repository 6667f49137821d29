#pragma once
#include <nlohmann/json_fwd.hpp>

#include "session/model.hpp"

namespace viceroy::session {
/// How a session reaches the engines that run beside the actors. What they say comes back through
/// `Session::receive`. Neither method is called with a lock of the session held.
class Link {
 public:
  virtual ~Link() = default;

  /// Delivers a command to the engine of each rank, in order, without waiting for them. Called on
  /// the session's thread.
  virtual void send(MeshId mesh, const RankSet& ranks, const nlohmann::json& command) = 0;

  /// Checks a new breakpoint against the source at hand, so that the ranks need not each compile
  /// it: moves its line to one with code, and marks it verified or refused. Leaves it pending if
  /// only the ranks can tell. Called on the thread that adds the breakpoint.
  virtual void check(Breakpoint& breakpoint) = 0;
};
}  // namespace viceroy::session
