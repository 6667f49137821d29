#pragma once
#include <sys/types.h>

#include <functional>

namespace viceroy::host {
/// Tells which deaths by SIGKILL were the OOM killer's. Linux gives only the host's count of its
/// kills, so each is matched with one death at the same time, or else with none.
class OomKills {
 public:
  explicit OomKills(long count) : explained_(count), earlier_(count) {}

  /// For a proc that SIGKILL has just ended.
  bool claim(long count);
  /// Call it every second. Kills that no proc has claimed by the next call were of other processes,
  /// unless a proc is still dying: a large one takes many seconds to give back its memory.
  void expire(long count, const std::function<bool()>& any_dying);

 private:
  long explained_;
  long earlier_;
};

long count_oom_kills();
/// Whether the process has been sent SIGKILL, and is yet to be reaped.
bool is_being_killed(pid_t pid);
}  // namespace viceroy::host
