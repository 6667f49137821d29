#pragma once
#include <sys/types.h>

#include <string>
#include <vector>

namespace viceroy::os {
struct Command {
  std::string program;
  std::vector<std::string> arguments;    // From argv[0].
  std::vector<std::string> environment;  // NAME=value
};

/// Starts `command` in a session of its own, with no signal blocked or ignored. Its descriptor n
/// is `fds[n]`. The caller reaps it.
pid_t spawn(const Command& command, const std::vector<int>& fds);

/// Kills a process that leads a process group, and the group.
void kill_group(pid_t leader);

/// Has this process get `signal` when `parent` exits, or now if it already has.
void die_with(pid_t parent, int signal);

/// This process's, as NAME=value.
std::vector<std::string> environment();

std::string host_name();

/// "SIGSEGV (Segmentation fault)"
std::string describe_signal(int signal);
}  // namespace viceroy::os
