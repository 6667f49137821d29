#pragma once
#include <cstdint>
#include <functional>

#include "os/fd.hpp"

namespace viceroy::wire {
/// Has `write` fill `size` bytes of a file in memory, and returns the file for reading.
///
/// Fresh pages cost several times the copy, so the latest files are kept and written again once no
/// process reads them. The returned descriptor holds a shared `flock`, which lasts while any copy
/// or mapping of it does, in any process: readers need not report back, even if they are killed.
os::Fd write_segment(std::uint64_t size, const std::function<void(char*)>& write);
}  // namespace viceroy::wire
