#include "host/oom_kills.hpp"

#include <csignal>
#include <fstream>
#include <string>

namespace viceroy::host {
namespace {
/// The number after `label` at the start of a line of a file of /proc, or 0.
unsigned long field(const std::string& path, std::string_view label, int base) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);)
    if (line.starts_with(label)) return std::stoul(line.substr(label.size()), nullptr, base);
  return 0;
}
}  // namespace

bool OomKills::claim(long count) {
  if (count <= explained_) return false;
  ++explained_;
  return true;
}

void OomKills::expire(long count, const std::function<bool()>& any_dying) {
  if (earlier_ > explained_ && !any_dying()) explained_ = earlier_;
  earlier_ = count;
}

long count_oom_kills() { return static_cast<long>(field("/proc/vmstat", "oom_kill ", 10)); }

bool is_being_killed(pid_t pid) {
  const auto pending = field("/proc/" + std::to_string(pid) + "/status", "ShdPnd:", 16);
  return (pending & (1UL << (SIGKILL - 1))) != 0;
}
}  // namespace viceroy::host
