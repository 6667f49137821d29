#pragma once
#include <sys/types.h>

#include "os/fd.hpp"

namespace viceroy::os {
/// Kills and reaps children until none is left. In a subreaper that ends every descendant.
void kill_descendants();

/// While it exists, a watchdog process kills what this process has started since, and all that
/// those start, if this process is killed.
///
/// Orphans cannot be found by their parent, and any program may change its session and environment.
/// So they are known by a random value of RLIMIT_LOCKS, which all inherit and Linux does not use.
/// Throws if that limit cannot be set.
class Watchdog {
 public:
  /// The watchdog is this program again, with this one argument. It must call `run`.
  static constexpr const char* argument = "--watchdog";
  static void run();

  Watchdog();
  Watchdog(const Watchdog&) = delete;
  ~Watchdog();

 private:
  Fd pipe_;  // Its end tells the watchdog to act.
  pid_t pid_ = 0;
};
}  // namespace viceroy::os
