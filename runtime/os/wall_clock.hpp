#pragma once
#include <chrono>

namespace viceroy::os {
/// As Python's `time.time`, for times that other processes read.
inline double seconds_since_epoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}
}  // namespace viceroy::os
