#pragma once
#include <string>

#include "os/process.hpp"
#include "wire/message.hpp"

namespace viceroy::host {
/// How to start the procs of a mesh.
struct Launch {
  std::string zygote_key;  // Launches with equal keys may share a zygote.
  os::Command command;
  std::string spec;    // JSON that only the zygote reads.
  bool moved = false;  // Whether it was asked for on another host.
};

/// From a `start_procs` request. Python's bytes that are not UTF-8 would not survive JSON, so the
/// command follows the spec as further parts, of strings that each end with a NUL: the program, the
/// arguments, the environment, and then for `move_launch` the spawner's Python and the changes.
Launch read_launch(const wire::Message& request);

/// Gives the command this host's Python in place of the spawner's, and this host's environment with
/// the spawner's changes. These are as `env` takes them, but that a bare name removes a variable.
void move_launch(Launch& launch, const wire::Message& request, const std::string& python);
}  // namespace viceroy::host
