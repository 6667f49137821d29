#pragma once
#include <filesystem>
#include <span>

namespace viceroy::trace {
/// Has the kernel (Landlock) refuse this thread, and the threads and processes that it starts, any
/// change to files outside `writable`, and from Linux 6.7 any TCP connection. It cannot be undone.
/// Returns false, having done nothing, where the kernel does not offer it.
///
/// This guards against accidents in replayed native code. It is no defence against a hostile trace.
bool confine_thread(std::span<const std::filesystem::path> writable);
}  // namespace viceroy::trace
